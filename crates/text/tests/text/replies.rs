use antiphon_text::{
    CallStyle::{self, Bare, Tagged},
    Part, ReplyParser,
    Thinking::{self, Off, Opened, Possible},
    Tool, ToolCall,
};
use serde_json::{Value, from_value, json};

fn tools() -> Vec<Tool> {
    let properties = json!({
        "text": {"type": "string"}, "count": {"type": "integer"}, "flag": {"type": "boolean"},
        "list": {"type": "array"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "code": {"enum": ["1", "2"]},
    });
    vec![Tool::new("f", "", json!({"type": "object", "properties": properties}))]
}

/// The parts, with neighbours of one kind joined.
fn parse<'a>(mut parser: ReplyParser, chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<Part> {
    let mut parts: Vec<_> = chunks.into_iter().flat_map(|chunk| parser.push(chunk)).collect();
    parts.extend(parser.finish());
    parts.dedup_by(|next, last| match (last, next) {
        (Part::Thinking(last), Part::Thinking(next)) | (Part::Text(last), Part::Text(next)) => {
            last.push_str(next);
            true
        }
        _ => false,
    });
    parts
}

fn whole(thinking: Thinking, style: CallStyle, stop: &[&str], reply: &str) -> Vec<Part> {
    let stop: Vec<_> = stop.iter().map(|&stop| stop.into()).collect();
    parse(ReplyParser::new(thinking, style, &tools(), &stop), [reply.as_bytes()])
}

fn thought(text: &str) -> Part {
    Part::Thinking(text.into())
}

fn text(text: &str) -> Part {
    Part::Text(text.into())
}

fn call(arguments: Value) -> Part {
    Part::Call(ToolCall { name: "f".into(), arguments: from_value(arguments).unwrap() })
}

#[test]
fn thinking_is_kept_apart() {
    for (thinking, reply, parts) in [
        (
            Opened,
            "\nSo\n\nyes </thin\n</think>\n\nNo </think>\n",
            vec![thought("So\n\nyes </thin"), text("No </think>\n")],
        ),
        (Opened, "cut off </thi", vec![thought("cut off </thi")]),
        (Opened, "<tool_call>{\"name\": \"f\"}</tool_call>", vec![thought("<tool_call>{\"name\": \"f\"}</tool_call>")]),
        (Possible, "\n<think>\nHm\n</think>\n\nYes", vec![thought("Hm"), text("Yes")]),
        (Possible, "<think>\n\n</think>\n\nYes", vec![text("Yes")]),
        (Possible, "  <this> <think>a", vec![text("  <this> <think>a")]),
        (Possible, "<thin", vec![text("<thin")]),
        (Off, "<think>a</think>", vec![text("<think>a</think>")]),
    ] {
        assert_eq!(whole(thinking, Tagged, &[], reply), parts, "{reply}");
    }
}

#[test]
fn calls_are_read_in_every_form() {
    let xml = |parameters: &[(&str, &str)]| {
        let body: String =
            parameters.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).collect();
        format!("<tool_call>\n<function=f>\n{body}</function>\n</tool_call>")
    };
    let typed =
        xml(&[("text", "42"), ("count", "42"), ("flag", "True"), ("list", "[1]"), ("maybe", "None"), ("code", "1")]);
    let odd = xml(&[("text", "\n a </parameter> b\n"), ("count", "many"), ("maybe", "7"), ("other", "{\"a\": 1}")]);
    for (style, reply, parts) in [
        (
            Tagged,
            typed,
            vec![call(json!({"text": "42", "count": 42, "flag": true, "list": [1], "maybe": null, "code": "1"}))],
        ),
        (
            Tagged,
            odd,
            vec![call(json!({"text": "\n a </parameter> b\n", "count": "many", "maybe": "7", "other": {"a": 1}}))],
        ),
        (Tagged, format!("Wait.\n\n{0}\n{0}\n", xml(&[])), vec![text("Wait."), call(json!({})), call(json!({}))]),
        (
            Tagged,
            r#"<tool_call> {"name": "f", "arguments": {"a": 1}} </tool_call>"#.into(),
            vec![call(json!({"a": 1}))],
        ),
        (Tagged, r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}"#.into(), vec![call(json!({"a": 1}))]),
        (Bare, r#" {"type": "function", "name": "f", "parameters": {"a": 1}}"#.into(), vec![call(json!({"a": 1}))]),
    ] {
        assert_eq!(whole(Off, style, &[], &reply), parts, "{reply}");
    }
}

#[test]
fn a_faulty_call_loses_no_text() {
    for (style, reply) in [
        (Tagged, "A\n\n<tool_call>\n<function=f>\n<parameter=text>\ncut o"),
        (Tagged, "<tool_call>\n<function=unknown>\n</function>\n</tool_call> after"),
        (Tagged, "<tool_call><function=f>stray<parameter=a>1</parameter></function></tool_call>"),
        (Tagged, "<tool_call><function=f><parameter=a>1</parameter><parameter=a>2</parameter></function></tool_call>"),
        (Tagged, r#"<tool_call>{"name": "f", "arguments": [1]}</tool_call>"#),
        (Tagged, r#"<tool_call>{"name": "f", "city": "Oslo"}</tool_call>"#),
        (Tagged, "ends in \n<tool_c"),
        (Bare, r#" {"answer": 1} and more"#),
        (Bare, r#"Say {"name": "f"}"#),
    ] {
        assert_eq!(whole(Off, style, &[], reply), [text(reply)]);
    }
    let reply = r#"<tool_call>{"name": "f"}</tool_call>"#;
    assert_eq!(parse(ReplyParser::new(Off, Tagged, &[], &[]), [reply.as_bytes()]), [text(reply)]);
}

#[test]
fn a_stop_string_ends_only_the_answer() {
    for (stop, reply, parts) in [
        (&["END"][..], "END</think>an EN ENEND more", vec![thought("END"), text("an EN EN")]),
        (&["abcd", "bc"], "</think>xabcd", vec![text("xa")]),
        (&["é!"], "</think>café", vec![text("café")]),
        (&["name"], r#"</think><tool_call>{"name": "f"}</tool_call>a name"#, vec![call(json!({})), text("a ")]),
    ] {
        assert_eq!(whole(Opened, Tagged, stop, reply), parts, "{reply}");
    }
}

#[test]
fn text_comes_as_soon_as_it_is_certain_and_in_whole_characters() {
    let mut parser = ReplyParser::new(Off, Tagged, &[], &["ab".into()]);
    let chunks = [&b"x \xf0\x9f"[..], b"\x98", b"\x80a", b"c\xff\xc3", b"a", b"bc"];
    let expected =
        [vec![text("x ")], vec![], vec![text("😀")], vec![text("ac\u{fffd}")], vec![text("\u{fffd}")], vec![]];
    assert_eq!(chunks.map(|chunk| parser.push(chunk)), expected);
    assert!(parser.is_stopped());
}

#[test]
fn any_chunking_equals_the_whole_and_plain_text_is_unchanged() {
    let fragments = "<think>|</think>|<tool_call>|</tool_call>|<function=f>|</function>|<parameter=a>|</parameter>|\
                     {\"name\": \"f\"}|<|\n| |a|b|é|😀";
    let fragments: Vec<&[u8]> = fragments.split('|').map(str::as_bytes).chain([&b"\xf0\x9f"[..], b"\x80"]).collect();
    let mut calls = 0;
    for seed in 0..20_000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut reply: Vec<u8> = (0..rng.usize(..14)).flat_map(|_| *rng.choice(&fragments).unwrap()).copied().collect();
        reply.push(b' ');
        let (thinking, style) = (rng.choice([Off, Possible, Opened]).unwrap(), rng.choice([Tagged, Bare]).unwrap());
        let stop: Vec<_> = ["ab", "\né", "<<"].into_iter().filter(|_| rng.bool()).map(String::from).collect();
        let parser = || ReplyParser::new(thinking, style, &tools(), &stop);
        let parts = parse(parser(), [&reply[..]]);
        assert_eq!(parse(parser(), reply.chunk_by(|_, _| rng.bool())), parts, "seed {seed}");

        let has_call = parts.iter().any(|part| matches!(part, Part::Call(_)));
        calls += usize::from(has_call);
        if thinking == Off && stop.is_empty() && !has_call {
            assert_eq!(parts, [text(&String::from_utf8_lossy(&reply))], "seed {seed}");
        }
    }
    assert!(calls > 20, "{calls}");
}
