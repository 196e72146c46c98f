//! What a reply holds, why it ends, and what is refused.

use std::{collections::HashSet, fs, ops::ControlFlow};

use antiphon::{ChatEvent, ChatOptions, Error, Finish, Message, SamplingOptions, Tool};
use serde_json::{Value, json};

use crate::{engine, exactly, hello, load, random, tiny};

#[test]
fn a_seed_fixes_the_reply() {
    let (mut model, mut options) = (random("qwen3_5"), exactly(30));
    options.seed = None;
    let [first, second] = [(); 2].map(|()| model.chat(&hello(), &options).unwrap());
    assert_ne!(first.tokens, second.tokens);
    options.seed = Some(first.seed);
    assert_eq!(random("qwen3_5").chat(&hello(), &options).unwrap().message, first.message);
}

#[test]
fn each_sampling_option_takes_effect() {
    let mut model = random("llama");
    let mut tokens = |change: fn(&mut SamplingOptions)| {
        let mut options = exactly(60);
        change(&mut options.sampling);
        model.chat(&hello(), &options).unwrap().tokens
    };
    let greedy = tokens(|sampling| sampling.temperature = Some(0.0));
    assert_ne!(tokens(|_| {}), greedy);
    assert_eq!(tokens(|sampling| sampling.top_k = Some(1)), greedy);
    assert_eq!(tokens(|sampling| sampling.top_p = Some(0.0)), greedy);
    assert_eq!(tokens(|sampling| sampling.min_p = Some(1.0)), greedy);
    let distinct = |tokens: Vec<u32>| HashSet::<u32>::from_iter(tokens).len();
    assert_eq!(distinct(tokens(|sampling| (sampling.top_k, sampling.repetition_penalty) = (Some(1), Some(100.0)))), 60);
    let greedy = distinct(greedy);
    assert!(distinct(tokens(|sampling| (sampling.top_k, sampling.presence_penalty) = (Some(1), Some(-2.0)))) < greedy);
    assert!(distinct(tokens(|sampling| (sampling.top_k, sampling.frequency_penalty) = (Some(1), Some(-2.0)))) < greedy);
}

#[test]
fn defaults_come_from_the_checkpoint_and_then_from_advice() {
    for (family, stored, thinking, temperature, expected) in [
        ("llama", json!({}), false, None, (0.7, 50, 0.9, 0.0)),
        ("llama", json!({"temperature": 0.6, "top_k": -1}), false, None, (0.6, 0, 0.9, 0.0)),
        ("llama", json!({"temperature": 0.6, "do_sample": false}), false, None, (0.0, 50, 0.9, 0.0)),
        ("qwen3_5", json!({}), false, None, (1.0, 20, 1.0, 2.0)),
        ("qwen3_5", json!({}), true, None, (1.0, 20, 0.95, 1.5)),
        ("qwen3_5", json!({"temperature": 0.6}), false, Some(0.0), (0.0, 20, 1.0, 0.0)),
        ("qwen3_5_moe", json!({"top_p": 0.5}), false, None, (0.7, 20, 0.5, 1.5)),
    ] {
        let mut model = load(engine(), |folder| {
            tiny::random(folder, family);
            fs::write(folder.join("generation_config.json"), stored.to_string()).unwrap();
        });
        let mut options = exactly(1);
        (options.thinking, options.sampling.temperature) = (Some(thinking), temperature);
        let SamplingOptions { temperature, top_k, top_p, presence_penalty, .. } =
            model.chat(&hello(), &options).unwrap().sampling;
        assert_eq!((temperature.unwrap(), top_k.unwrap(), top_p.unwrap(), presence_penalty.unwrap_or(0.0)), expected);
    }
}

#[test]
fn events_add_up_to_the_message_and_the_finish_says_why() {
    let script = [
        "Hm.\n</th",
        "ink>\n\nOne",
        " two",
        "\n<tool_call><function=add><parameter=a>",
        "1</parameter></function></tool_call>",
    ];
    let mut model = load(engine(), |folder| tiny::scripted(folder, &script));
    let mut reply = |change: fn(&mut ChatOptions), cancel_at: &str| {
        let (mut options, mut streamed) = (ChatOptions::default(), Message::assistant(""));
        options.thinking = Some(true);
        options.tools = vec![Tool::new("add", "Adds", json!({"properties": {"a": {"type": "integer"}}}))];
        change(&mut options);
        let reply = model.stream(&hello(), &options, |event| {
            match event {
                ChatEvent::Thinking(text) => streamed.thinking.push_str(text),
                ChatEvent::Text(text) => streamed.text.push_str(text),
                ChatEvent::ToolCall(call) => streamed.tool_calls.push(call.clone()),
                _ => {}
            }
            if event == ChatEvent::Text(cancel_at) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let reply = reply.unwrap();
        assert_eq!((&reply.message, &*streamed.thinking), (&streamed, "Hm."));
        (streamed.text, json!(streamed.tool_calls), reply.finish, reply.tokens.len())
    };
    let (call, none) = (json!([{"name": "add", "arguments": {"a": 1}}]), json!([]));
    assert_eq!(reply(|_| {}, ""), ("One two".into(), call, Finish::ToolCalls, 6));
    assert_eq!(reply(|_| {}, "One"), ("One".into(), none.clone(), Finish::Cancelled, 2));
    assert_eq!(reply(|options| options.stop = vec!["e t".into()], ""), ("On".into(), none.clone(), Finish::Stop, 3));
    assert_eq!(
        reply(|options| options.max_tokens = Some(4), ""),
        (format!("One two{}", script[3]), none.clone(), Finish::Length, 4)
    );
    assert_eq!(
        reply(|options| options.tools.clear(), ""),
        (format!("One{}", script[2..].concat()), none, Finish::End, 6)
    );
}

#[test]
fn an_answer_always_fits_its_schema_and_thinking_stays_free() {
    let (mut model, mut options) = (random("qwen3_5"), ChatOptions::default());
    options.sampling.top_k = Some(0);
    options.json_schema = Some(json!({
        "type": "object", "required": ["word", "size"], "additionalProperties": false,
        "properties": {"word": {"type": "string", "maxLength": 8}, "size": {"enum": [1, "large"]}},
    }));
    for seed in 0..30 {
        (options.seed, options.thinking) = (Some(seed), Some(seed % 3 == 0));
        let reply = model.chat(&hello(), &options).unwrap();
        let answer: Value = serde_json::from_str(&reply.message.text).unwrap();
        assert_eq!((reply.finish, answer.as_object().unwrap().len()), (Finish::End, 2));
        assert!(
            answer["word"].as_str().unwrap().chars().count() <= 8 && (answer["size"] == 1 || answer["size"] == "large")
        );
        assert_eq!(reply.message.thinking.is_empty(), seed % 3 != 0);
    }

    let mut model = load(engine(), |folder| tiny::scripted(folder, &["Hm.</think>Not JSON"]));
    (options.thinking, options.json_schema) = (Some(true), Some(json!({"const": [1]})));
    let message = model.chat(&hello(), &options).unwrap().message;
    assert_eq!((&*message.thinking, &*message.text), ("Hm.", "[1]"));
}

#[test]
fn the_context_bounds_the_prompt_and_the_reply() {
    let mut model = load(engine().context(60), |folder| tiny::random(folder, "qwen3_5"));
    for len in [60, 10_000_000] {
        let error = model.chat(&[Message::user("7".repeat(len))], &exactly(1)).unwrap_err();
        assert!(matches!(&error, Error::Context(line) if line.contains("holds 60")), "{error}");
    }
    let reply = model.chat(&hello(), &exactly(1000)).unwrap();
    assert_eq!((reply.finish, reply.prompt_tokens + reply.tokens.len()), (Finish::Length, 60));
}

#[test]
fn bad_options_are_errors_that_leave_the_model_usable() {
    let mut model = random("llama");
    let before = model.chat(&hello(), &exactly(5)).unwrap().tokens;
    let mut refuses = |cause: &str, change: fn(&mut ChatOptions)| {
        let mut options = ChatOptions::default();
        change(&mut options);
        assert!(matches!(model.chat(&hello(), &options), Err(Error::Options(line)) if line.contains(cause)), "{cause}");
    };
    refuses("temperature", |options| options.sampling.temperature = Some(f32::NAN));
    refuses("top-p", |options| options.sampling.top_p = Some(1.5));
    refuses("min-p", |options| options.sampling.min_p = Some(-0.1));
    refuses("presence", |options| options.sampling.presence_penalty = Some(f32::INFINITY));
    refuses("frequency", |options| options.sampling.frequency_penalty = Some(3.0));
    refuses("repetition", |options| options.sampling.repetition_penalty = Some(0.0));
    refuses("at least 1", |options| options.max_tokens = Some(0));
    refuses("stop strings", |options| options.stop = vec![String::new()]);
    refuses("two tools", |options| options.tools = vec![Tool::new("f", "", json!({})); 2]);
    refuses("colour", |options| options.json_schema = Some(json!({"type": "colour"})));
    refuses("not among", |options| options.forced_tokens = vec![9999]);
    assert_eq!(model.chat(&hello(), &exactly(5)).unwrap().tokens, before);
}
