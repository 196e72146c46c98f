//! Going on from an earlier call must give what a fresh model would.

use std::ops::ControlFlow;

use antiphon::{ChatEvent, ChatModel, ChatOptions, Error, Finish, Message, Reply};

use crate::{FAMILIES, exactly, hello, random, tiny};

/// The reply, after checking it against that of `fresh`.
fn checked(model: &mut ChatModel, fresh: &mut ChatModel, messages: &[Message], options: &ChatOptions) -> Reply {
    let run = |model: &mut ChatModel| {
        let mut logs = Vec::new();
        let reply = model.stream(messages, options, |event| {
            if let ChatEvent::Token { log_probability, .. } = event {
                logs.push(log_probability);
            }
            ControlFlow::Continue(())
        });
        (reply.unwrap(), logs)
    };
    fresh.forget();
    let ((reply, logs), (expected, expected_logs)) = (run(model), run(fresh));
    assert_eq!((&reply.tokens, expected.reused_tokens), (&expected.tokens, 0));
    assert!(logs.iter().zip(&expected_logs).all(|(a, b)| (a - b).abs() < 1e-4), "{logs:?} {expected_logs:?}");
    reply
}

#[test]
fn a_later_turn_reuses_all_but_the_rewritten_opening() {
    for (family, thinking) in FAMILIES.into_iter().flat_map(|family| [(family, false), (family, true)]) {
        let (mut model, mut fresh, mut messages, mut options) = (random(family), random(family), hello(), exactly(12));
        options.thinking = Some(thinking);
        let mut lasting = 0;
        for _ in 0..4 {
            let reply = checked(&mut model, &mut fresh, &messages, &options);
            assert_eq!(reply.reused_tokens, lasting, "{family}");
            let think =
                model.prompt_tokens(&messages, &options).unwrap().iter().rposition(|&id| id == tiny::TURN_END + 1);
            lasting = think.unwrap();
            messages.extend([Message::assistant(format!("So {}", reply.message.text)), Message::user("And then?")]);
        }
    }
}

#[test]
fn any_sequence_of_edits_and_cancellations_equals_fresh_runs() {
    for family in FAMILIES {
        let (mut model, mut fresh, mut messages, mut reused) = (random(family), random(family), hello(), 0);
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..60 {
            let (mut options, text) = (exactly(rng.usize(1..6)), "ab c".repeat(rng.choice([1, 2, 200]).unwrap()));
            options.thinking = Some(rng.bool());
            match rng.u8(..5) {
                0 => messages.truncate(rng.usize(1..=messages.len().min(3))),
                1 => messages.extend([Message::assistant("Calling"), Message::tool(text)]),
                2 => messages.extend([Message::assistant("Yes"), Message::user(text)]),
                3 => *messages.last_mut().unwrap() = Message::user(text),
                _ => {}
            }
            if rng.u8(..3) == 0 {
                let flow = |_: ChatEvent| if rng.bool() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
                model.stream(&messages, &options, flow).unwrap();
            } else {
                reused += checked(&mut model, &mut fresh, &messages, &options).reused_tokens;
            }
        }
        assert!(reused > 1000, "{family}: {reused}");
    }
}

#[test]
fn a_prompt_can_be_cancelled_between_chunks_and_taken_up_again() {
    for family in FAMILIES {
        let (mut model, messages, mut events) = (random(family), [Message::user("7".repeat(1200))], 0);
        let reply = model.stream(&messages, &exactly(3), |event| {
            assert!(matches!(event, ChatEvent::Prompt { done: 512, total: 1200.. }));
            events += 1;
            ControlFlow::Break(())
        });
        assert_eq!(
            (reply.map(|reply| (reply.finish, reply.tokens)).unwrap(), events),
            ((Finish::Cancelled, vec![]), 1)
        );
        assert_eq!(checked(&mut model, &mut random(family), &messages, &exactly(3)).reused_tokens, 512);
    }
}

#[test]
fn adapters_are_chosen_for_each_reply_and_share_no_state() {
    let folder = tempfile::tempdir().unwrap();
    let paths = [1, 2].map(|seed| {
        let path = folder.path().join(seed.to_string());
        tiny::adapter(&path, seed);
        path.to_str().unwrap().to_owned()
    });
    for family in FAMILIES {
        let mut model = random(family);
        let reply = |model: &mut ChatModel, adapter| {
            let mut options = exactly(20);
            options.adapter = adapter;
            model.chat(&hello(), &options).map(|reply| (reply.tokens, reply.reused_tokens))
        };
        let base = reply(&mut model, None).unwrap();
        let [one, two] = paths.each_ref().map(|path| Some(model.load_adapter(path).unwrap()));
        let [first, second] = [one, two].map(|adapter| reply(&mut model, adapter).unwrap());
        assert!(first.0 != base.0 && second.0 != base.0 && first.0 != second.0);
        assert_eq!((first.1, second.1), (0, 0));
        assert!(matches!(reply(&mut model, two).unwrap(), (tokens, 1..) if tokens == second.0));
        assert_eq!(reply(&mut model, one).unwrap(), first);

        model.drop_adapter(one.unwrap());
        assert!(matches!(reply(&mut model, one), Err(Error::Options(_))));
        assert_eq!([None, two].map(|adapter| reply(&mut model, adapter).unwrap()), [base, second]);
        let mut other = random(family);
        paths.iter().for_each(|path| _ = other.load_adapter(path).unwrap());
        assert!(matches!(reply(&mut other, two), Err(Error::Options(_))));
    }
}
