//! Reading the little-endian fields of a GGUF header without passing the file's end.

use std::borrow::Cow;

/// Why a header cannot be parsed.
pub(super) type Fault = Cow<'static, str>;

/// The bytes not yet read.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8], Fault> {
        self.0.split_off(..len).ok_or("it ends inside its header".into())
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        Ok(self.take(N)?.try_into().expect("N bytes"))
    }

    pub fn u32(&mut self) -> Result<u32, Fault> {
        self.bytes().map(u32::from_le_bytes)
    }

    /// A 64-bit count or offset. One that this machine cannot hold saturates, and fails the check that follows.
    pub fn size(&mut self) -> Result<usize, Fault> {
        self.bytes().map(|bytes| u64::from_le_bytes(bytes).try_into().unwrap_or(usize::MAX))
    }

    /// A count of `what`, up to `most`.
    pub fn count(&mut self, what: &str, most: usize) -> Result<usize, Fault> {
        let count = self.size()?;
        if count <= most { Ok(count) } else { Err(format!("it claims {count} {what}").into()) }
    }

    pub fn string(&mut self) -> Result<&'a [u8], Fault> {
        let len = self.size()?;
        self.take(len)
    }

    /// The name of a key or tensor, which is safe to show in a message.
    pub fn name(&mut self) -> Result<&'a str, Fault> {
        let is_plain = |name: &&str| name.len() <= 1024 && !name.contains(char::is_control);
        str::from_utf8(self.string()?).ok().filter(is_plain).ok_or("a name in its header is not plain text".into())
    }
}
