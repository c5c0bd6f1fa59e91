//! The sample shop's products.

use std::path::Path;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::SampleOptions;

const PRODUCT_TYPES: [&str; 7] = ["kettle", "lamp", "rucksack", "teapot", "notebook", "blanket", "umbrella"];
const COLORS: [&str; 5] = ["Red", "Green", "Blue", "Black", "White"];

/// Every hundredth product is requested but has no row.
pub fn is_deleted(product_id: u32) -> bool {
    product_id.is_multiple_of(100)
}

pub fn build_slug(product_id: u32) -> String {
    format!("hand-made-garden-furniture-{:016x}-{product_id}", xxh3_64_with_seed(&product_id.to_le_bytes(), 0))
}

pub fn write_database(path: &Path, options: &SampleOptions) -> Result<()> {
    // Truncates the database of an earlier sample.
    std::fs::write(path, [])?;
    let connection = rusqlite::Connection::open(path)?;
    connection.execute_batch(
        "BEGIN; CREATE TABLE product (id INTEGER PRIMARY KEY, slug TEXT UNIQUE, name TEXT, price REAL, stock INTEGER)",
    )?;
    let mut insert = connection.prepare("INSERT INTO product VALUES (?, ?, ?, ?, ?)")?;
    for id in (1..=options.ids).filter(|&id| !is_deleted(id)) {
        let slug = options.text_ids.then(|| build_slug(id));
        let color = COLORS[id as usize % COLORS.len()];
        let product_type = PRODUCT_TYPES[id as usize % PRODUCT_TYPES.len()];
        let price = f64::from(id % 9000 + 199) / 100.0;
        let stock = id % 37;
        insert.execute((id, slug, format!("{color} {product_type} {id}"), price, stock))?;
    }
    Ok(connection.execute_batch("COMMIT")?)
}
