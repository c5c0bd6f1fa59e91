// Reads or writes the file `entry` with Jackson's default typing, as Spring Data Redis does, or with JDK serialization.
//
// usage: java JavaCache.java jackson|jdk read|write
package com.example.shop;

import com.fasterxml.jackson.annotation.JsonTypeInfo;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.*;
import java.math.BigDecimal;

public class JavaCache {
    static final File ENTRY = new File("entry");

    public static void main(String[] arguments) throws Exception {
        Thread.currentThread().setContextClassLoader(Product.class.getClassLoader());
        var mapper = new ObjectMapper();
        mapper.activateDefaultTyping(
                mapper.getPolymorphicTypeValidator(), ObjectMapper.DefaultTyping.NON_FINAL, JsonTypeInfo.As.PROPERTY);
        var output = new PrintStream(System.out, true, "UTF-8");
        switch (String.join(" ", arguments)) {
            case "jackson write" -> mapper.writeValue(ENTRY, Product.createSample());
            case "jackson read" -> {
                var product = (Product) mapper.readValue(ENTRY, Object.class);
                output.println(product.name + " " + product.price.add(product.price));
            }
            case "jdk write" -> {
                try (var stream = new ObjectOutputStream(new FileOutputStream(ENTRY))) {
                    stream.writeObject(Product.createSample().name);
                }
            }
            case "jdk read" -> output.println(new ObjectInputStream(new FileInputStream(ENTRY)).readObject());
            default -> throw new IllegalArgumentException("expected jackson|jdk read|write");
        }
    }
}

class Product {
    public Long id;
    public String name;
    public BigDecimal price;

    static Product createSample() {
        var product = new Product();
        product.id = 1L;
        product.name = "Th\u00e9";
        product.price = new BigDecimal("2.50");
        return product;
    }
}
