//! Bounding the memory of a JSON text before it is parsed. A value takes some hundred bytes, however short its text.

use anyhow::{Result, ensure};

pub fn check_value_count(text: &str, limit: usize) -> Result<()> {
    ensure!(count_values(text) <= limit, "it is past the limit of {limit} JSON values");
    Ok(())
}

/// Every value but the outermost follows a bracket or a comma. An empty list or object counts twice.
fn count_values(text: &str) -> usize {
    let (mut bytes, mut count, mut is_in_string) = (text.bytes(), 1, false);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b'[' | b'{' | b',' if !is_in_string => count += 1,
            _ => {}
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Config::default() })]

        #[test]
        fn marks_inside_strings_are_no_values(texts in prop::collection::vec(r#"[\\",\[{é]{0,6}"#, 1..5)) {
            prop_assert_eq!(super::count_values(&serde_json::json!({&texts[0]: texts}).to_string()), 2 + texts.len());
        }
    }
}
