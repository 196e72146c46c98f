//! `antiphon bench chat`: the work of `llama-bench`, on random tokens from an empty context, plus a greedy choice
//! after every step.

use std::{
    io::{self, Write},
    ops::ControlFlow,
    process::ExitCode,
    time::Instant,
};

use antiphon::ChatOptions;
use anyhow::{Result, bail};
use serde_json::json;

use super::Times;
use crate::{
    Usage,
    args::{join, rate, seconds},
    chat::{args::BenchArgs, describe},
};

/// Enough to compile a GPU's kernels and wake the threads.
const WARMING_STEPS: usize = 4;

pub fn run(args: BenchArgs) -> Result<ExitCode> {
    let (mut model, adapter, load) = args.model.load(args.random_weights)?;
    let (prompt_tokens, steps) = (args.prompt_tokens as usize, args.steps as usize);
    if prompt_tokens.max(steps) >= model.context() {
        bail!(Usage(format!("--prompt-tokens and --steps must be below the context, {}", model.context())));
    }
    let (mut rng, size) = (fastrand::Rng::with_seed(0), model.vocabulary_size() as u32);
    let mut random = |len: usize| (0..len).map(|_| rng.u32(..size)).collect::<Vec<_>>();
    let mut options = ChatOptions::default();
    options.adapter = adapter;
    options.ignore_end = true;
    options.sampling.temperature = Some(0.0);
    options.sampling.repetition_penalty = Some(1.0);

    let (start, mut results) = (Instant::now(), json!({}));
    for (name, tokens, prompt_len, reply_len) in [("pp", prompt_tokens, prompt_tokens, 1), ("tg", steps, 1, steps)] {
        if tokens == 0 {
            continue;
        }
        let prompts: Vec<_> = (0..args.batch).map(|_| random(prompt_len)).collect();
        // Left to itself, a model may repeat one token, and so never miss an expert.
        options.forced_tokens = random(reply_len);
        let mut pass = |max_tokens: usize| {
            options.max_tokens = Some(max_tokens);
            model.forget();
            let start = Instant::now();
            model.complete_all(&prompts, &options, |_, _| ControlFlow::Continue(()))?;
            Ok(start.elapsed())
        };
        pass(WARMING_STEPS)?;
        let times = Times::measure(args.runs, || pass(reply_len))?;
        results[format!("{name}{tokens}")] = json!({
            "median_s": seconds(times.median()),
            "min_s": seconds(times.min()),
            "runs": times.runs(),
            "tokens": tokens * args.batch,
            "tokens_per_s": rate(tokens * args.batch, times.median()),
        });
    }

    let settings = json!({
        "job": "chat",
        "model": args.model.job.model,
        "lora": args.model.lora,
        "random_weights": args.random_weights,
        "batch": args.batch,
        "load_s": seconds(load),
    });
    writeln!(io::stdout(), "{}", join([settings, results, describe(&model)]))?;
    args.model.job.report_timings(load, start.elapsed(), [describe(&model)]);
    Ok(ExitCode::SUCCESS)
}
