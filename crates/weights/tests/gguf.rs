//! GGUF files: block decoding against the `gguf` Python package, metadata, parts, and damage.

use std::{fs, path::Path};

use antiphon_weights::{BLOCK, Block, Checkpoint, Coding, Tensor, read_json};
use serde_json::json;

const F32: u32 = 0;
const Q8_0: u32 = 8;

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn field(key: &str, kind: u32, value: &[u8]) -> Vec<u8> {
    [&string(key), &kind.to_le_bytes()[..], value].concat()
}

fn array(key: &str, kind: u32, len: u64, values: &[u8]) -> Vec<u8> {
    field(key, 9, &[&kind.to_le_bytes()[..], &len.to_le_bytes(), values].concat())
}

/// `dimensions` are innermost first.
fn listing(name: &str, dimensions: &[u64], kind: u32, offset: u64) -> Vec<u8> {
    let sizes: Vec<u8> = dimensions.iter().flat_map(|len| len.to_le_bytes()).collect();
    let count = dimensions.len() as u32;
    [&string(name), &count.to_le_bytes()[..], &sizes, &kind.to_le_bytes(), &offset.to_le_bytes()].concat()
}

fn file(fields: &[Vec<u8>], tensors: &[Vec<u8>], alignment: usize, data: &[u8]) -> Vec<u8> {
    let counts = [tensors.len() as u64, fields.len() as u64].map(u64::to_le_bytes);
    let mut bytes = [b"GGUF\x03\0\0\0", counts.as_flattened(), &fields.concat(), &tensors.concat()].concat();
    bytes.resize(bytes.len().next_multiple_of(alignment), 0);
    [&bytes, data].concat()
}

fn open(bytes: &[u8]) -> Result<Checkpoint, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("a.gguf"), bytes).unwrap();
    Checkpoint::open(&folder.path().join("a.gguf")).map_err(|error| error.to_string())
}

fn sample() -> Vec<u8> {
    let fields = [
        field("general.alignment", 4, &256u32.to_le_bytes()),
        field("a.name", 8, &string("é")),
        field("a.small", 3, &(-2i16).to_le_bytes()),
        field("a.half", 6, &0.5f32.to_le_bytes()),
        field("a.on", 7, &[1]),
        array("a.words", 8, 2, &[string("x"), string("")].concat()),
        array("scores", 6, 1, &(-1.5f32).to_le_bytes()),
        array("a.kinds", 1, 2, &[3, 255]),
    ];
    file(&fields, &[listing("w", &[2], F32, 0)], 256, [1.5f32, -2.0].map(f32::to_le_bytes).as_flattened())
}

#[test]
fn every_type_decodes_to_the_bits_that_the_gguf_package_gives() {
    #[derive(serde::Deserialize)]
    struct Expected {
        name: String,
        id: u32,
        values: usize,
        bytes: usize,
        digest: u64,
    }
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/blocks.json");
    for Expected { name, id, values, bytes, digest } in read_json::<Vec<_>>(&path).unwrap() {
        let data: Vec<_> =
            Tensor::seeded(0, &name, &[bytes]).to_vec().iter().map(|x| (x.to_bits() >> 4) as u8).collect();
        let checkpoint = open(&file(&[], &[listing("w", &[values as u64 / 2, 2], id, 0)], 32, &data)).unwrap();
        assert_eq!(checkpoint.entries()["w"].dtype, name);
        let tensor = checkpoint.get("w", &[2, values / 2]).unwrap();
        let bits = |values: &[f32]| values.iter().map(|x| if x.is_nan() { 1 } else { x.to_bits() }).collect::<Vec<_>>();
        let whole = bits(&tensor.to_vec());
        let hash = |hash: u64, &bits: &u32| (hash ^ u64::from(bits)).wrapping_mul(0x100_0000_01b3);
        assert_eq!(whole.iter().fold(0xcbf2_9ce4_8422_2325, hash), digest, "{name}");

        tensor.release(0..2);
        for (start, len) in [(0, 1), (3, 2), (5, 3), (7, 20), (8, 9), (values / BLOCK - 3, 3)] {
            let mut part = vec![0.0; len * BLOCK - 5];
            tensor.read(start * BLOCK + 5, &mut part);
            assert_eq!(bits(&part), whole[start * BLOCK + 5..][..part.len()], "{name} from value {start}");
            if let Some(coding) = tensor.coding() {
                let mut blocks = vec![Block::default(); len];
                tensor.read_blocks(start, &mut blocks);
                let part: Vec<_> = blocks.iter().flat_map(|block| block.values(coding)).collect();
                assert_eq!(bits(&part), whole[start * BLOCK..][..part.len()], "{name} from block {start}");
            }
        }
    }
}

#[test]
fn seeded_blocks_are_centred_and_scaled_by_their_rows() {
    for coding in Coding::ALL {
        let values = Tensor::seeded_blocks(1, "w", &[64, 256], coding).to_vec();
        let moment = |power| values.iter().map(|x| (16.0 * x).powi(power)).sum::<f32>() / values.len() as f32;
        assert!(moment(1).abs() < 0.05 && (0.8..1.4).contains(&moment(2)), "{coding:?}: {} {}", moment(1), moment(2));
    }
}

#[test]
fn metadata_reads_back_by_type() {
    let checkpoint = open(&sample()).unwrap();
    assert_eq!(checkpoint.get("w", &[1, 2]).unwrap().to_vec(), [1.5, -2.0]);
    let metadata = checkpoint.metadata().unwrap();
    assert_eq!((metadata.string("a.name"), metadata.string("a.words")), (Some("é"), None));
    assert_eq!((metadata.integer::<i32>("a.small"), metadata.integer::<u32>("a.small")), (Some(-2), None));
    assert_eq!((metadata.float("a.half"), metadata.flag("a.on")), (Some(0.5), Some(true)));
    assert!(metadata.strings("a.words").unwrap().eq(["x", ""]) && metadata.integers("a.kinds").unwrap().eq([3, -1]));
    assert!(metadata.floats("scores").unwrap().eq([-1.5]) && metadata.floats("a.kinds").is_none());
    let section = json!({"name": "é", "small": -2, "half": 0.5, "on": true, "words": ["x", ""], "kinds": [3, -1]});
    assert_eq!(Some(&metadata.section("a.")), section.as_object());
}

#[test]
fn every_truncation_is_refused_and_no_changed_byte_panics() {
    let whole = sample();
    for at in 0..whole.len() {
        assert!(open(&whole[..at]).is_err(), "{at} bytes");
        let mut changed = whole.clone();
        changed[at] ^= 0x81;
        if let Ok(checkpoint) = open(&changed) {
            checkpoint.metadata().unwrap().section("");
            assert!(checkpoint.get("w", &[2]).ok().is_none_or(|tensor| tensor.to_vec().len() == 2));
        }
    }
}

#[test]
fn faults_are_named() {
    let tensors = |listings: &[Vec<u8>]| file(&[], listings, 32, &[0; 1024]);
    let fields = |fields: &[Vec<u8>]| file(fields, &[], 32, &[]);
    for (bytes, cause) in [
        (b"version https://git-lfs".to_vec(), "not a GGUF file"),
        (b"GGUF\x01\0\0\0".to_vec(), "version 1"),
        (b"GGUF\0\0\0\x03".to_vec(), "big-endian"),
        ([&b"GGUF\x02\0\0\0"[..], &[0x11; 16]].concat(), "claims 1229782938247303441 tensors"),
        (fields(&[array("a", 0, u64::MAX, &[])]), "values in an array"),
        (fields(&[array("a", 9, 1, &[0; 12])]), "array of arrays"),
        (fields(&[field("a", 8, &u64::MAX.to_le_bytes())]), "ends inside its header"),
        (fields(&[field("a", 7, &[0]), field("a", 7, &[1])]), "key a twice"),
        (fields(&[field("general.alignment", 4, &[0; 4])]), "alignment of 0"),
        (tensors(&[listing("w", &[1; 5], F32, 0)]), "four dimensions"),
        (tensors(&[listing("w", &[1 << 40, 1 << 40], F32, 0)]), "impossible for F32"),
        (tensors(&[listing("w", &[16, 2], Q8_0, 0)]), "impossible for Q8_0"),
        (tensors(&[listing("w", &[256], F32, u64::MAX)]), "ends before the data of w"),
        (tensors(&[listing("w", &[256], F32, 0), listing("x", &[256], F32, 0)]), "overlap"),
        (tensors(&[listing("w", &[256], 10, 0)]), "w is stored as Q2_K; the supported types are [F32, F16"),
        (tensors(&[listing("w", &[256], 99, 0)]), "stored as GGUF type 99"),
    ] {
        let tensor = open(&bytes).and_then(|checkpoint| checkpoint.get("w", &[256]).map_err(|error| error.to_string()));
        assert!(tensor.as_ref().is_err_and(|error| error.contains(cause)), "{cause}: {tensor:?}");
    }
}

#[test]
fn any_part_of_a_split_model_opens_all_of_it() {
    let folder = tempfile::tempdir().unwrap();
    let paths = [1, 2].map(|part| folder.path().join(format!("m-Q8_0-0000{part}-of-00002.gguf")));
    for (part, name) in ["a", "b"].into_iter().enumerate() {
        let fields = [field("split.count", 2, &[2, 0]), field("split.no", 2, &[part as u8, 0])];
        fs::write(&paths[part], file(&fields, &[listing(name, &[1], F32, 0)], 32, &[0; 4])).unwrap();
    }
    for path in &paths {
        let checkpoint = Checkpoint::open(path).unwrap();
        assert!(checkpoint.entries().keys().eq(["a", "b"]));
        assert_eq!(checkpoint.metadata().unwrap().integer("split.no"), Some(0));
    }
    let renamed = folder.path().join("m.gguf");
    fs::rename(&paths[1], &renamed).unwrap();
    assert!(Checkpoint::open(&paths[0]).err().unwrap().to_string().contains("00002-of-00002.gguf"));
    assert!(Checkpoint::open(&renamed).err().unwrap().to_string().contains("one of 2 parts"));
}

// Windows does not let a mapped file shrink.
#[cfg(unix)]
#[test]
fn fetching_from_a_file_that_has_shrunk_is_an_error() {
    let stored = tempfile::NamedTempFile::new().unwrap();
    fs::write(stored.path(), file(&[], &[listing("w", &[4096, 4], F32, 0)], 32, &[0; 1 << 16])).unwrap();
    let tensor = Checkpoint::open(stored.path()).unwrap().get("w", &[4, 4096]).unwrap();
    tensor.fetch(0..4).unwrap();
    stored.as_file().set_len(40_000).unwrap();
    tensor.prefetch(0..4);
    tensor.fetch(0..2).unwrap();
    assert!(tensor.fetch(2..3).unwrap_err().to_string().contains("cut short"));
}
