//! Trained weights.

use antiphon::Engine;
use antiphon_graph::Precision;
use antiphon_models::LanguageModel;
use antiphon_weights::Checkpoint;
use serde::Deserialize;

use crate::backends::{Backend, run};

#[derive(Deserialize)]
struct Exchange {
    prompt: Vec<u32>,
    reply: Vec<u32>,
}

#[test]
fn smollm2_gives_the_greedy_tokens_of_transformers() {
    let Ok(name) = std::env::var("ANTIPHON_TEST_CHAT") else {
        return println!("skipped: ANTIPHON_TEST_CHAT is not set");
    };
    let path = Engine::default().inspect(&name).unwrap().path;
    let model = LanguageModel::describe(&path, &Checkpoint::open(&path).unwrap()).unwrap();
    let (backends, _turn) = Backend::all();
    for backend in backends.iter().filter(|backend| backend.is_fast()) {
        let session = &mut backend.load(&model, Precision::F32);
        for Exchange { prompt, reply } in
            serde_json::from_str::<Vec<_>>(include_str!("data/smollm2-135m.json")).unwrap()
        {
            let (mut text, mut position) = (prompt.clone(), 0);
            for _ in &reply {
                let token =
                    run(session, model.programs.generate, None, &[(0, position, &text[position..])]).choices[0].token;
                position = text.len();
                text.push(token);
            }
            assert_eq!(text[prompt.len()..], reply, "on {}", backend.name());
            println!("{} equal tokens on {}", reply.len(), backend.name());
        }
    }
}
