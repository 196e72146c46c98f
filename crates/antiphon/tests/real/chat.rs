//! Conversations with SmolLM2.

use std::env;

use antiphon::{ChatModel, ChatOptions, Device, Engine, Error, Finish, Message, Precision, Tool};
use serde_json::{Value, json};

use crate::turn;

fn smollm2(precision: Precision) -> Option<ChatModel> {
    let name =
        env::var("ANTIPHON_TEST_CHAT").inspect_err(|_| println!("skipped: ANTIPHON_TEST_CHAT is not set")).ok()?;
    Some(Engine::default().device(Device::Cpu).precision(precision).chat_model(&name).unwrap())
}

#[test]
fn a_greedy_conversation_equals_that_of_transformers_and_reuses_its_first_turn() {
    let _turn = turn();
    let Some(mut model) = smollm2(Precision::F32) else { return };
    let (mut options, mut messages) = (ChatOptions::default(), Vec::new());
    options.sampling.temperature = Some(0.0);
    // The tokens of the prompt, those reused, and those of the reply.
    for (question, answer, counts) in [
        ("What is the capital of France?", "The capital of France is Paris.", [37, 0, 8]),
        ("Which river runs through it?", "The river that runs through Paris is the Seine River.", [61, 44, 13]),
    ] {
        messages.push(Message::user(question));
        let reply = model.chat(&messages, &options).unwrap();
        assert_eq!((&*reply.message.text, reply.finish), (answer, Finish::End));
        assert_eq!([reply.prompt_tokens, reply.reused_tokens, reply.tokens.len()], counts);
        messages.push(reply.message);
    }
}

#[test]
fn it_follows_a_schema_and_refuses_tools_and_thinking() {
    let _turn = turn();
    let Some(mut model) = smollm2(Precision::Auto) else { return };
    let (mut options, messages) = (ChatOptions::default(), [Message::user("What is the capital of France? Use JSON.")]);
    options.sampling.temperature = Some(0.0);
    options.json_schema = Some(json!({
        "type": "object", "required": ["capital"], "additionalProperties": false,
        "properties": {"capital": {"type": "string", "maxLength": 20}},
    }));
    let answer: Value = serde_json::from_str(&model.chat(&messages, &options).unwrap().message.text).unwrap();
    assert_eq!(answer, json!({"capital": "Paris"}));

    options.json_schema = None;
    options.tools = vec![Tool::new("atlas", "Looks up a country", json!({}))];
    assert!(matches!(model.chat(&messages, &options), Err(Error::Options(line)) if line.contains("cannot use tools")));
    options.thinking = Some(true);
    assert!(matches!(model.chat(&messages, &options), Err(Error::Options(line)) if line.contains("cannot think")));
}
