// Reads or writes the file `entry` with the two libraries that go-redis/cache calls, MessagePack and S2.
//
// usage: go run go_cache.go read|write NAME
package main

import (
	"bytes"
	"fmt"
	"os"

	"github.com/klauspost/compress/s2"
	"github.com/vmihailenco/msgpack/v5"
)

const minCompressedLength = 64

type Product struct {
	ID   int64
	Name string
}

func panicOnError(err error) {
	if err != nil {
		panic(err)
	}
}

func writeEntry(product Product) {
	var buffer bytes.Buffer
	encoder := msgpack.NewEncoder(&buffer)
	encoder.UseCompactInts(true)
	panicOnError(encoder.Encode(product))
	entry := append(buffer.Bytes(), 0)
	if buffer.Len() >= minCompressedLength {
		entry = append(s2.Encode(nil, buffer.Bytes()), 1)
	}
	panicOnError(os.WriteFile("entry", entry, 0o600))
}

func readEntry() (product Product) {
	entry, err := os.ReadFile("entry")
	panicOnError(err)
	if entry[len(entry)-1] != 0 {
		panic("expected an uncompressed entry")
	}
	panicOnError(msgpack.Unmarshal(entry[:len(entry)-1], &product))
	return product
}

func main() {
	if os.Args[1] == "write" {
		writeEntry(Product{ID: 1, Name: os.Args[2]})
	} else {
		fmt.Printf("%+v\n", readEntry())
	}
}
