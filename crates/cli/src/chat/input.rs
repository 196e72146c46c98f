//! The text that `antiphon chat` reads from files and standard input.

use std::{
    fs::File,
    io::{self, BufRead, Read},
    path::Path,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use antiphon::Tool;
use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::log;

/// Many times any model's context. It ends a stream that never would.
const MOST_BYTES: u64 = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(3);

fn text(source: impl Read) -> Result<String> {
    let mut source = io::BufReader::new(source.take(MOST_BYTES));
    let text: Result<String> = crate::text::parts(&mut source).collect();
    if source.get_ref().limit() == 0 {
        bail!("it is longer than {} MiB, far past any model's context", MOST_BYTES >> 20);
    }
    Ok(text?.replace("\r\n", "\n"))
}

/// All of standard input, without the last line's ending.
pub fn piped() -> Result<String> {
    // A script may leave standard input open by accident, which would otherwise look like a hang.
    let (begun, waiting) = mpsc::channel::<()>();
    thread::spawn(move || {
        if waiting.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            log("waiting for text on standard input; if there is none, add </dev/null");
        }
    });
    let mut stdin = io::stdin().lock();
    let first = stdin.fill_buf().map(drop);
    drop(begun);
    let text = first.map_err(Into::into).and_then(|()| text(stdin)).context("standard input")?;
    Ok(text.trim_end_matches('\n').into())
}

pub fn json(path: &Path) -> Result<Value> {
    let read = || serde_json::from_str(&text(File::open(path)?)?).context("it is not JSON");
    read().with_context(|| path.display().to_string())
}

/// An array of tools, one alone, or a request that has them under `tools`.
pub fn tools(path: &Path) -> Result<Vec<Tool>> {
    let mut file = json(path)?;
    let tools = match file.get_mut("tools").map(Value::take).unwrap_or(file) {
        Value::Array(tools) => tools,
        tool => vec![tool],
    };
    let read =
        |(index, tool)| serde_json::from_value(tool).with_context(|| format!("{}, tool {index}", path.display()));
    (1..).zip(tools).map(read).collect()
}
