//! `antiphon chat` as users run it, on tiny models. No test reaches the network.

#[path = "../../antiphon/tests/chat/tiny.rs"]
mod tiny;

use std::{
    fs,
    io::Read,
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A working folder with the models `random` and `scripted`, and some files.
struct Home(TempDir);

struct Run {
    status: i32,
    out: String,
    err: String,
}

const CALL: &str = r#"{"name":"time","arguments":{}}"#;
const TOOLS: &str = "[\n  {\"type\": \"function\", \"function\": {\"name\": \"time\", \"description\": \"Ét\"}}\n]\n";

impl Home {
    fn new() -> Self {
        let home = Self(TempDir::new().unwrap());
        tiny::random(&home.0.path().join("random"), "qwen3_5");
        let call = format!("\n<tool_call>{CALL}</tool_call>");
        tiny::scripted(&home.0.path().join("scripted"), &["Hm.</think>", "Sure\x1b[2J.", &call]);
        tiny::adapter(&home.0.path().join("lora"), 1);
        home.write("tools.json", TOOLS);
        home.write("endless.json", json!({"type": "string", "pattern": "^(x-){45000}$"}).to_string());
        home
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_antiphon"));
        command.args(line.split(' ')).current_dir(&self.0);
        command.env("HF_HUB_CACHE", self.0.path().join("hub")).env("HF_HUB_OFFLINE", "1").env("TERM", "xterm");
        command
    }

    fn run(&self, line: &str, stdin: impl AsRef<[u8]>) -> Run {
        self.write("stdin", stdin);
        let output = self.command(line).stdin(fs::File::open(self.0.path().join("stdin")).unwrap()).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Run { status: output.status.code().unwrap(), out, err }
    }

    fn json(&self, line: &str, stdin: impl AsRef<[u8]>) -> Value {
        let run = self.run(line, stdin);
        assert_eq!(run.status, 0, "{line}: {}", run.err);
        serde_json::from_str(&run.out).unwrap()
    }
}

#[test]
fn the_answer_and_calls_go_to_standard_output_and_the_rest_to_standard_error() {
    let home = Home::new();
    let run = home.run("chat Hi -m scripted --think --tools tools.json --timings", "");
    assert_eq!((run.status, run.out), (0, format!("Sure\x1b[2J.\n{CALL}\n")));
    let timings: Value = serde_json::from_str(run.err.strip_prefix("Hm.\n\n").unwrap()).unwrap();
    assert!(timings["load_s"].is_f64() && timings["run_s"].is_f64() && timings["stages"]["prompt_s"].is_f64());
    assert_eq!((&timings["reply_tokens"], timings.get("expert_misses")), (&json!(4), Some(&Value::Null)));

    let record = home.json("chat Hi -m scripted --think --tools tools.json --format json", "");
    let fields = ["text", "thinking", "tool_calls", "finish"].map(|key| &record[key]);
    assert_eq!(json!(fields), json!(["Sure\x1b[2J.", "Hm.", [{"name": "time", "arguments": {}}], "tool_calls"]));

    let run = home.run("chat Hi -m scripted --think --no-think --max-tokens 1", "");
    assert_eq!(
        (run.status, &*run.out, &*run.err),
        (0, "Hm.</think>\n", "warning: the reply was cut off at --max-tokens\n")
    );
    assert_eq!(home.run("chat Hi -m scripted --think --stop nothing --stop re", "").out, "Su\n");
}

#[test]
fn arguments_pipes_and_files_in_any_encoding_give_the_same_reply() {
    let (home, chat) = (Home::new(), "chat -m random --seed 1 --max-tokens 20 --format json --tools tools.json");
    let expected = home.json(&format!("{chat} Caf\u{e9}\n\nWhy?"), "");
    assert_eq!(home.json(&format!("{chat} Why?"), "Caf\u{e9}\n"), expected);
    let encodings: [fn(&str) -> Vec<u8>; 3] = [
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for encode in encodings {
        home.write("tools.json", encode(TOOLS));
        assert_eq!(home.json(chat, encode("Caf\u{e9}\n\nWhy?\n")), expected);
    }
    for change in
        ["--system Rhyme.", "--lora lora", "--temperature 0", "--top-k 2", "--top-p 0.1", "--repetition-penalty 0.1"]
    {
        assert_ne!(home.json(&format!("{chat} {change}"), "Caf\u{e9}\n\nWhy?")["text"], expected["text"], "{change}");
    }
}

#[test]
fn a_schema_gives_valid_json_or_a_failure() {
    let home = Home::new();
    home.write("schema.json", r#"{"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}"#);
    serde_json::from_value::<[bool; 2]>(home.json("chat Hi -m random --json-schema schema.json", "")).unwrap();
    let run = home.run("chat Hi -m random --json-schema schema.json --max-tokens 2", "");
    assert_eq!((run.status, &*run.err), (1, "error: the JSON is incomplete, because the reply reached --max-tokens\n"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_model_of_three_times_the_budget_stays_within_it_and_says_the_same() {
    const BUDGET_MIB: u64 = 128;
    let home = Home::new();
    let folder = home.0.path().join("large");
    tiny::with_experts(&folder, "qwen3_5_moe", [256, 2048]);
    assert!(fs::metadata(folder.join("model.safetensors")).unwrap().len() >= (3 * BUDGET_MIB) << 20);
    // Varied text reaches many experts.
    let prompt: String = (0..900).map(|at| char::from(b'!' + (at * at / 7 % 94u32) as u8)).collect();
    let [[resident, bounded], [quantised, quantised_bounded]] = ["f32", "int8"].map(|precision| {
        [String::new(), format!(" --memory-budget {BUDGET_MIB}MiB")].map(|budget| {
            let chat =
                "chat -m large --device cpu --threads 2 --seed 1 --max-tokens 200 --context 1200 --timings --precision";
            let run = home.run(&format!("{chat} {precision}{budget}"), &prompt);
            assert_eq!(run.status, 0, "{}", run.err);
            (run.out, serde_json::from_str::<Value>(run.err.lines().last().unwrap()).unwrap())
        })
    });
    let count = |timings: &Value, key: &str| timings[key].as_u64().unwrap();
    assert_eq!((&bounded.0, &quantised_bounded.0), (&resident.0, &quantised.0));
    assert!(count(&quantised_bounded.1, "expert_misses") > 0);
    assert!(count(&resident.1, "peak_rss_mb") > 3 * BUDGET_MIB, "{}", resident.1);
    assert!(count(&bounded.1, "peak_rss_mb") < BUDGET_MIB, "{}", bounded.1);
    // The budget could hold 170 of the 512 experts at most, so some were evicted.
    assert!(count(&bounded.1, "expert_misses") > 170 && count(&bounded.1, "expert_hits") > 0, "{}", bounded.1);
}

#[test]
fn faults_are_one_line_that_names_the_cause() {
    let home = Home::new();
    home.write("nameless.json", r#"[{"name": "a"}, {"description": "b"}]"#);
    home.write("colour.json", r#"{"type": "colour"}"#);
    for (line, stdin, status, cause) in [
        ("chat -m random", &b" \n"[..], 2, "nothing to reply to"),
        ("chat -m random", b"caf\xe9", 1, "standard input: it is not text in UTF-8"),
        ("chat -m random --context 50", &[b'7'; 1 << 20], 1, "the context holds 50"),
        ("chat Hi -m random --context 100001", b"", 2, "from 2 to 100000"),
        ("chat Hi --temperature -1", b"", 2, "temperature must be"),
        ("chat Hi --tools nowhere.json", b"", 1, "nowhere.json"),
        ("chat Hi --tools random/chat_template.jinja", b"", 1, "it is not JSON"),
        ("chat Hi --tools nameless.json", b"", 1, "nameless.json, tool 2"),
        ("chat Hi -m random --json-schema colour.json", b"", 2, "colour"),
        ("chat Hi -m random --lora random", b"", 1, "adapter_config.json"),
        ("chat Hi -m random --memory-budget 1k", b"", 2, "budget"),
        ("chat Hi", b"", 1, "Qwen/Qwen3.5-0.8B"),
        ("transcribe tools.json -m random", b"", 1, "cannot transcribe"),
        ("bench chat -m random --context 512", b"", 2, "below the context"),
    ] {
        let run = home.run(line, stdin);
        assert!(run.err.starts_with("error: ") && run.err.contains(cause), "{line}: {}", run.err);
        assert_eq!((run.status, &*run.out, run.err.lines().count()), (status, "", 1), "{line}: {}", run.err);
    }
}

#[test]
fn a_closed_pipe_ends_the_reply_quietly() {
    let home = Home::new();
    let mut command = home.command("chat Hi -m random --json-schema endless.json");
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 3]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!((output.status.code(), &*output.stderr), (Some(0), &b""[..]));
}

#[test]
fn bench_and_inspect_cover_language_models() {
    let home = Home::new();
    let inspected = home.run("inspect random", "").out;
    assert!(["qwen3_5", "chat", "100,000 tokens"].iter().all(|fact| inspected.contains(fact)), "{inspected}");
    assert!(home.run("models", "").out.contains("qwen3.5-0.8b (default)"));

    ["tokenizer.json", "model.safetensors"]
        .iter()
        .for_each(|file| fs::remove_file(home.0.path().join("random").join(file)).unwrap());
    let line = home.json("bench chat -m random --random-weights --runs 2 --lora lora", "");
    assert!(
        ["pp512", "tg128"].iter().all(|key| line[key]["tokens_per_s"].as_f64() > Some(0.0) && line[key]["runs"] == 2)
    );
    let line = home.json("bench chat -m random --random-weights --runs 1 --batch 3 -p 0 -n 5", "");
    assert_eq!((&line["tg5"]["tokens"], line.get("pp0")), (&json!(15), None));
}

#[cfg(unix)]
mod on_a_terminal {
    use rexpect::{process::WaitStatus, session::PtySession};

    use super::*;

    fn spawn(home: &Home, line: &str) -> PtySession {
        rexpect::session::spawn_command(home.command(line), Some(120_000)).unwrap()
    }

    /// Types `keys` at the next `prompt`.
    fn type_at(terminal: &mut PtySession, prompt: &str, keys: &str) {
        terminal.exp_string("\x1b[?2004h").unwrap();
        terminal.exp_string(prompt).unwrap();
        terminal.send(keys).unwrap();
        terminal.flush().unwrap();
    }

    fn next_timings(terminal: &mut PtySession) -> Value {
        serde_json::from_str(&terminal.exp_regex(r#"\{"load_s.*\}\r"#).unwrap().1).unwrap()
    }

    fn leave(mut terminal: PtySession) {
        type_at(&mut terminal, "> ", "\x04");
        terminal.exp_eof().unwrap();
        assert!(matches!(terminal.process().wait(), Ok(WaitStatus::Exited(_, 0))));
    }

    #[test]
    fn ctrl_c_stops_a_reply_and_the_conversation_goes_on() {
        let home = Home::new();
        let mut terminal = spawn(&home, "chat -m random --json-schema endless.json --timings");
        type_at(&mut terminal, "> ", "never mind\x03");
        let counts = [(); 2].map(|()| {
            type_at(&mut terminal, "> ", "Hi\r");
            terminal.exp_string("x-x-").unwrap();
            terminal.send_control('c').unwrap();
            let timings = next_timings(&mut terminal);
            assert!(timings["reply_tokens"].as_u64() < Some(90_000));
            timings["reused_tokens"].as_u64().unwrap()
        });
        assert!(counts[0] == 0 && counts[1] > 0, "{counts:?}");
        leave(terminal);
    }

    #[test]
    fn a_failed_turn_is_forgotten_and_tools_are_answered() {
        let home = Home::new();
        let mut terminal = spawn(&home, "chat -m scripted --think --tools tools.json --context 300 --timings");
        type_at(&mut terminal, "> ", &format!("{}\r", "7".repeat(300)));
        terminal.exp_string("the context holds 300").unwrap();
        // The left arrow and backspace make this "Hi".
        type_at(&mut terminal, "> ", "Hxi\x1b[D\x7f\r");
        terminal.exp_string("Sure\\u001b[2J.").unwrap();
        let first = next_timings(&mut terminal)["prompt_tokens"].clone();
        assert_eq!(first, home.json("chat Hi -m scripted --think --tools tools.json -f json", "")["prompt_tokens"]);

        type_at(&mut terminal, "time returns> ", "noon\r");
        assert!(next_timings(&mut terminal)["prompt_tokens"].as_u64() > first.as_u64());
        type_at(&mut terminal, "time returns> ", "\x03");
        type_at(&mut terminal, "> ", "/clear\r");
        type_at(&mut terminal, "> ", "Hi\r");
        assert_eq!(next_timings(&mut terminal)["prompt_tokens"], first);
        leave(terminal);
    }
}
