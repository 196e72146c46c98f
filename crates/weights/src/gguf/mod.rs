//! GGUF files of versions 2 and 3: metadata, a list of tensors, padding, and the tensors' data.

mod cursor;
mod metadata;

use std::{collections::BTreeMap, path::Path, sync::Arc};

use cursor::{Cursor, Fault};
pub use metadata::Metadata;

use crate::{Entry, Error, encoding::Encoding, mapped::MappedFile};

/// The most keys or tensors in a file.
const MOST_LISTED: usize = 1 << 16;
const MOST_PARTS: usize = 999;

/// The names of tensor types, by number. Retired numbers have none.
#[rustfmt::skip]
const TYPE_NAMES: [&str; 42] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64",
    "F64", "IQ1_M", "BF16", "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4", "Q1_0",
];

/// The name that a GGUF file's parts share, and their number, if `name` is like `model-00001-of-00003.gguf`.
pub fn split_gguf_name(name: &str) -> Option<(&str, usize)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    let number = |text: &str| text.parse().ok().filter(|n| text.len() == 5 && (1..=MOST_PARTS).contains(n));
    number(index).and(number(count)).map(|count| (stem, count))
}

/// The names of all parts of the model that the GGUF file `name` belongs to, in order.
pub fn gguf_parts(name: &str) -> Vec<String> {
    match split_gguf_name(name) {
        Some((stem, count)) => (1..=count).map(|part| format!("{stem}-{part:05}-of-{count:05}.gguf")).collect(),
        None => vec![name.into()],
    }
}

/// Maps the file at `path` and, if it is one of several parts, the others beside it.
pub(crate) fn open(path: &Path) -> Result<(Metadata, BTreeMap<String, Entry>), Error> {
    let (metadata, entries) = open_part(path)?;
    let Some(count @ 2..) = metadata.integer::<usize>("split.count") else { return Ok((metadata, entries)) };
    let names = gguf_parts(&path.file_name().unwrap_or_default().to_string_lossy());
    if names.len() != count {
        return Err(Error::Unusable {
            path: path.into(),
            cause: format!("it is one of {count} parts, whose names must end like -00001-of-{count:05}.gguf"),
        });
    }
    let (metadata, mut entries) = open_part(&path.with_file_name(&names[0]))?;
    for name in &names[1..] {
        entries.extend(open_part(&path.with_file_name(name))?.1);
    }
    if metadata.integer("split.tensors.count").is_some_and(|total: usize| total != entries.len()) {
        return Err(Error::Damaged { path: path.into(), cause: "its parts do not belong together".into() });
    }
    Ok((metadata, entries))
}

fn open_part(path: &Path) -> Result<(Metadata, BTreeMap<String, Entry>), Error> {
    let file = MappedFile::open(path)?;
    let mut cursor = Cursor(&file);
    let unusable = |cause: &str| Err(Error::Unusable { path: path.into(), cause: cause.into() });
    if cursor.bytes().ok() != Some(*b"GGUF") {
        return unusable("it is not a GGUF file; name one, or the folder with config.json and the weights");
    }
    match cursor.u32().map_err(|fault| file.damaged(fault))? {
        2 | 3 => parse(&file, cursor).map_err(|fault| file.damaged(fault)),
        version if matches!(version.swap_bytes(), 2 | 3) => unusable("big-endian GGUF files are not supported"),
        version => unusable(&format!("it has GGUF version {version}; 2 and 3 are supported")),
    }
}

fn parse(file: &Arc<MappedFile>, mut cursor: Cursor) -> Result<(Metadata, BTreeMap<String, Entry>), Fault> {
    let (tensors, keys) = (cursor.count("tensors", MOST_LISTED)?, cursor.count("keys", MOST_LISTED)?);
    let metadata = Metadata::parse(file, &mut cursor, keys)?;
    let mut entries = BTreeMap::new();
    for _ in 0..tensors {
        let name = cursor.name()?;
        if entries.insert(name.to_owned(), entry(file, &mut cursor, name)?).is_some() {
            return Err(format!("it has the tensor {name} twice").into());
        }
    }
    let alignment = metadata.integer::<u32>("general.alignment").unwrap_or(32);
    if !alignment.is_power_of_two() {
        return Err(format!("its alignment of {alignment} is not a power of two").into());
    }
    let data_start = (file.len() - cursor.0.len()).next_multiple_of(alignment as usize);
    let mut unclaimed = file.len();
    for (name, entry) in &mut entries {
        // The size of an unsupported type is not needed: such a tensor is refused if the model asks for it.
        let bytes = Encoding::named(&entry.dtype).map_or(0, |encoding| encoding.bytes(entry.shape.iter().product()));
        entry.offset = entry.offset.saturating_add(data_start);
        if entry.offset.saturating_add(bytes) > file.len() {
            return Err(format!("it ends before the data of {name}").into());
        }
        unclaimed = unclaimed.checked_sub(bytes).ok_or("its tensors overlap")?;
    }
    metadata.release();
    Ok((metadata, entries))
}

/// One tensor of the list. Its offset counts from the start of the data.
fn entry(file: &Arc<MappedFile>, cursor: &mut Cursor, name: &str) -> Result<Entry, Fault> {
    let dimensions @ 0..=4 = cursor.u32()? else { return Err(format!("{name} has over four dimensions").into()) };
    // The file lists dimensions innermost first.
    let mut shape = (0..dimensions).map(|_| cursor.size()).collect::<Result<Vec<_>, _>>()?;
    shape.reverse();
    let id = cursor.u32()?;
    let known = TYPE_NAMES.get(id as usize).filter(|name| !name.is_empty());
    let dtype = known.map_or_else(|| format!("GGUF type {id}"), |&name| name.into());
    let countable = shape.iter().try_fold(size_of::<f32>(), |bytes, &len| bytes.checked_mul(len)).is_some();
    let unit = Encoding::named(&dtype).map_or(1, |encoding| encoding.unit().0);
    if !countable || !shape.last().unwrap_or(&1).is_multiple_of(unit) {
        return Err(format!("{name} has the shape {shape:?}, which is impossible for {dtype}").into());
    }
    Ok(Entry { shape, dtype, file: file.clone(), offset: cursor.size()? })
}
