//! Text that came from a model or its files must not be able to drive a terminal.

use std::io::{self, IsTerminal, Write};

/// Writes `text` at once. On a terminal, control characters are spelled out, in a way that keeps JSON valid.
pub fn write(mut stream: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    if stream.is_terminal() {
        stream.write_all(spell_controls(text).as_bytes())?;
    } else {
        stream.write_all(text.as_bytes())?;
    }
    stream.flush()
}

fn spell_controls(text: &str) -> String {
    let spell = |character: char| match character {
        '\r' => String::new(),
        _ if character.is_control() && !matches!(character, '\n' | '\t') => format!("\\u{:04x}", u32::from(character)),
        _ => character.into(),
    };
    text.chars().map(spell).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_newlines_and_tabs_stay_controls() {
        assert_eq!(super::spell_controls("é\u{1b}[2J\u{9b}\u{8}\t\r\n"), "é\\u001b[2J\\u009b\\u0008\t\n");
    }
}
