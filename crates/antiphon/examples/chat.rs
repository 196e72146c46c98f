//! Streams the replies to two questions. The second reuses what the model computed for the first.
//!
//! `cargo run --release --example chat -- [MODEL]`

use std::{io::Write, ops::ControlFlow};

use antiphon::{ChatEvent, ChatOptions, DEFAULT_CHAT_MODEL, Engine, Message};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).unwrap_or(DEFAULT_CHAT_MODEL.into());
    let mut model = Engine::default().chat_model(&name)?;
    let mut options = ChatOptions::default();
    options.max_tokens = Some(200);

    let mut messages = vec![Message::system("Answer in one sentence.")];
    for question in ["What is the capital of France?", "Which river runs through it?"] {
        println!("> {question}");
        messages.push(Message::user(question));
        let reply = model.stream(&messages, &options, |event| {
            if let ChatEvent::Text(text) = event {
                print!("{text}");
                let _ = std::io::stdout().flush();
            }
            ControlFlow::Continue(())
        })?;
        println!("\n({} of {} prompt tokens reused)", reply.reused_tokens, reply.prompt_tokens);
        messages.push(reply.message);
    }
    Ok(())
}
