use antiphon_text::{Error, SchemaCompiler};
use serde::Deserialize;
use serde_json::json;

use crate::{CONTROLS, DOCUMENT_END, TURN_END, tiny};

const SIZE: u32 = 470;

#[test]
fn any_walk_through_the_allowed_tokens_fits_the_schema() {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Answer {
        name: String,
        sizes: Vec<u8>,
    }
    let sizes = json!({"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 200}, "maxItems": 3});
    let schema = json!({
        "type": "object", "required": ["name", "sizes"], "additionalProperties": false, "$defs": {"sizes": sizes},
        "properties": {"name": {"type": "string", "maxLength": 12}, "sizes": {"$ref": "#/$defs/sizes"}},
    });
    let format = tiny();
    let compiler = SchemaCompiler::new(format.tokenizer(), SIZE as usize, &[TURN_END]).unwrap();
    for seed in 0..100 {
        let (mut rng, mut text) = (fastrand::Rng::with_seed(seed), Vec::new());
        let mut constraint = compiler.compile(&schema, seed % 2 == 0).unwrap();
        while !constraint.is_complete() {
            let allowed: Vec<_> =
                (0..SIZE).filter(|id| constraint.allowed()[*id as usize / 32] >> (id % 32) & 1 == 1).collect();
            assert!(allowed.iter().all(|&id| id < CONTROLS), "control tokens and padding are never allowed");
            let token = rng.choice(allowed).unwrap();
            text.extend(format.tokenizer().vocabulary().bytes(token));
            constraint.advance(token).unwrap();
        }
        let Answer { name, sizes } = serde_json::from_slice(&text).unwrap();
        assert!(name.chars().count() <= 12 && sizes.len() <= 3 && sizes.iter().all(|size| (3..=200).contains(size)));
    }
}

#[test]
fn an_answer_that_could_go_on_may_end() {
    let format = tiny();
    let compiler = SchemaCompiler::new(format.tokenizer(), SIZE as usize, &[DOCUMENT_END, TURN_END]).unwrap();
    let mut constraint = compiler.compile(&json!({"type": "integer"}), false).unwrap();
    assert_eq!(constraint.allowed()[CONTROLS as usize / 32] >> (CONTROLS % 32), 0);
    constraint.advance(format.tokenizer().encode("7").unwrap()[0]).unwrap();
    assert_eq!(
        (constraint.allowed()[CONTROLS as usize / 32] >> (CONTROLS % 32), constraint.is_complete()),
        (0b101, false)
    );
}

#[test]
fn a_number_ends_after_twenty_digits_and_a_string_does_not() {
    let format = tiny();
    let compiler = SchemaCompiler::new(format.tokenizer(), SIZE as usize, &[TURN_END]).unwrap();
    let seven = format.tokenizer().encode("7").unwrap()[0];
    for (schema, opening, digits) in [
        (json!({"type": "integer"}), "", 20),
        (json!({"type": "array"}), r#"["\"", 77, "#, 20),
        (json!({"type": "array"}), r#"["\\", ""#, 30),
    ] {
        let mut constraint = compiler.compile(&schema, false).unwrap();
        format.tokenizer().encode(opening).unwrap().into_iter().for_each(|token| constraint.advance(token).unwrap());
        let mut write_seven = || constraint.allowed()[0] >> seven & 1 == 1 && constraint.advance(seven).is_ok();
        assert_eq!((0..30).take_while(|_| write_seven()).count(), digits, "{schema} {opening}");
    }
}

#[test]
fn a_bad_schema_is_a_one_line_error() {
    let compiler = SchemaCompiler::new(tiny().tokenizer(), SIZE as usize, &[TURN_END]).unwrap();
    for (schema, cause) in [
        (json!([]), "JSON object"),
        (json!({"type": "colour"}), "colour"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "string", "pattern": "("}), "regex"),
        (json!({"$ref": "#/nowhere"}), "nowhere"),
    ] {
        let Err(Error::Request(line)) = compiler.compile(&schema, false) else { panic!("{schema} was accepted") };
        assert!(line.contains(cause) && !line.contains('\n'), "{line}");
    }
}
