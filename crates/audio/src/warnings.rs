/// A kind of damage that reading survives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Damage {
    CutShort,
    BadPackets,
    BadSamples,
    Gap,
}

/// The first message of each kind of damage, so that the list stays short however broken the file is.
#[derive(Default)]
pub(crate) struct Warnings {
    kinds: Vec<Damage>,
    messages: Vec<String>,
}

impl Warnings {
    pub fn note(&mut self, kind: Damage, message: impl FnOnce() -> String) {
        if !self.kinds.contains(&kind) {
            self.kinds.push(kind);
            self.messages.push(message());
        }
    }

    pub fn messages(&self) -> &[String] {
        &self.messages
    }
}
