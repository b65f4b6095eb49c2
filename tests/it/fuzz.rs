//! Randomly mutated manifests, lists, vectors and footers never cause a panic or an untyped error.

use std::fs;
use std::ops::Range;

use datafusion_iceberg_changes::Error;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::bad_input::{FEED, session_of, table_with_deletes};
use crate::harness::{rows, seeds, try_run};

#[tokio::test]
async fn mutated_files_give_rows_or_a_typed_error() {
    let table = table_with_deletes(3);
    let ctx = session_of(&table).await;
    let queries = [FEED.to_owned(), format!("{FEED} WHERE id > 2 AND name <> 'x'")];
    let intact = [rows(&ctx, &queries[0]).await, rows(&ctx, &queries[1]).await];
    let files = table.stored_files();
    let mut errors = 0;
    for seed in seeds(0..200) {
        let mut rng = StdRng::seed_from_u64(seed);
        let kind = *["manifest.avro", "list.avro", "puffin", "parquet"].choose(&mut rng).unwrap();
        let of_kind: Vec<_> = files.iter().filter(|path| path.ends_with(kind)).collect();
        let path = of_kind.choose(&mut rng).unwrap();
        let whole = fs::read(path).unwrap();
        let target = parsed_part(&mut rng, kind, &whole);
        let (mutated, is_cut) = mutate(&mut rng, whole.clone(), target);
        fs::write(path, mutated).unwrap();

        let which = rng.random_range(0..queries.len());
        match try_run(&ctx, &queries[which]).await {
            // Only vectors have a checksum. Elsewhere a changed byte can be another valid value.
            Ok(outcome) if is_cut || kind == "puffin" => assert_eq!(outcome.rows(), intact[which]),
            Ok(_) => {}
            Err(error) => {
                let typed = Error::find(&error);
                let is_typed = matches!(
                    typed,
                    Some(Error::Damaged(_) | Error::Unsupported(_) | Error::InvalidRequest(_))
                );
                assert!(is_typed && error.to_string().contains("shop_orders"), "{path}: {error:?}");
                errors += 1;
            }
        }
        fs::write(path, whole).unwrap();
    }
    assert!(errors > 0, "no mutation was noticed");
}

/// Where a file's mutation is most likely to reach a parser.
fn parsed_part(rng: &mut StdRng, kind: &str, bytes: &[u8]) -> Range<usize> {
    let end = bytes.len();
    match kind {
        _ if rng.random_bool(0.25) => 0..end,
        "puffin" => 0..50,
        "parquet" => {
            let footer = u32::from_le_bytes(bytes[end - 8..end - 4].try_into().unwrap());
            end - 8 - footer as usize..end
        }
        // The records, after the schema.
        _ => end - 300..end,
    }
}

/// The mutated bytes, and whether they were only cut short.
pub fn mutate(rng: &mut StdRng, mut bytes: Vec<u8>, target: Range<usize>) -> (Vec<u8>, bool) {
    const HUGE_VARINT: [u8; 9] = [0xFE, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0x7F];
    let at = rng.random_range(target);
    let mutation = rng.random_range(0..8);
    match mutation {
        0 => bytes.truncate(at),
        1 => _ = bytes.remove(at),
        2 | 3 => {
            let huge = &HUGE_VARINT[*[0, 4].choose(rng).unwrap()..];
            bytes[at..].iter_mut().zip(huge).for_each(|(byte, new)| *byte = *new);
        }
        4 | 5 => bytes[at] = rng.random(),
        _ => bytes[at] ^= 1 << rng.random_range(0..8),
    }
    (bytes, mutation == 0)
}
