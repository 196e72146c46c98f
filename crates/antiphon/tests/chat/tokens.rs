//! The calls on token ids.

use std::{fs, ops::ControlFlow};

use antiphon::{ChatEvent, Error, Finish};

use crate::{FAMILIES, engine, exactly, hello, load, random, tiny};

const GO_ON: ControlFlow<()> = ControlFlow::Continue(());

fn ids(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(..tiny::VOCABULARY as u32)).collect()
}

#[test]
fn log_probabilities_equal_those_of_generation() {
    for family in FAMILIES {
        let (mut model, prompt, mut options, mut logs) = (random(family), ids(1, 505), exactly(16), Vec::new());
        options.sampling.presence_penalty = Some(0.0);
        let reply = model.complete(&prompt, &options, |event| {
            if let ChatEvent::Token { log_probability, .. } = event {
                logs.push(log_probability);
            }
            GO_ON
        });
        let scored = model.log_probabilities(&[prompt, reply.unwrap().tokens].concat(), None).unwrap();
        assert_eq!((scored.len(), logs.len()), (520, 16));
        assert!(scored[504..].iter().zip(&logs).all(|(a, b)| (a - b).abs() < 1e-4), "{family}");
    }
}

#[test]
fn a_batch_equals_its_members_alone() {
    for family in FAMILIES {
        let (mut model, prompts) = (random(family), [ids(1, 3), ids(2, 700), ids(3, 1), ids(4, 9)]);
        let stop_last = |index, _: ChatEvent| if index == 3 { ControlFlow::Break(()) } else { GO_ON };
        let replies = model.complete_all(&prompts, &exactly(10), stop_last).unwrap();
        assert_eq!(replies[3].finish, Finish::Cancelled);
        for (prompt, reply) in prompts.iter().zip(&replies[..3]) {
            model.forget();
            assert_eq!(model.complete(prompt, &exactly(10), |_| GO_ON).unwrap().tokens, reply.tokens, "{family}");
        }
    }
}

#[test]
fn routes_name_each_tokens_experts() {
    let (mut model, tokens) = (random("qwen3_5_moe"), ids(1, 530));
    let layers = model.routes(&tokens, None).unwrap();
    assert_eq!(layers.iter().map(Vec::len).collect::<Vec<_>>(), [530; 2]);
    for routes in layers.iter().flatten() {
        let [first, second] = routes[..] else { panic!("{routes:?}") };
        assert!(first.expert != second.expert && first.expert.max(second.expert) < 4);
        assert!(first.weight >= second.weight && (first.weight + second.weight - 1.0).abs() < 1e-5);
    }
    assert!(random("llama").routes(&tokens, None).unwrap().is_empty());
}

#[test]
fn a_model_without_a_tokenizer_takes_only_sound_ids() {
    let mut model = load(engine().context(20), |folder| {
        tiny::random(folder, "llama");
        fs::remove_file(folder.join("tokenizer.json")).unwrap();
    });
    assert!(matches!(model.chat(&hello(), &exactly(1)), Err(Error::Model(line)) if line.contains("no tokenizer")));
    let mut options = exactly(5);
    options.forced_tokens = vec![3, 2, 1];
    assert_eq!(model.complete(&[1], &options, |_| GO_ON).unwrap().tokens, [3, 2, 1]);
    assert!(matches!(model.complete(&[], &options, |_| GO_ON), Err(Error::Options(_))));
    assert!(matches!(model.complete(&[1; 20], &options, |_| GO_ON), Err(Error::Context(_))));
    assert!(matches!(model.log_probabilities(&[1, 480], None), Err(Error::Options(_))));
    assert!(model.log_probabilities(&[1], None).unwrap().is_empty());
}
