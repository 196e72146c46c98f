//! Loading a language model: its weights on this thread, and its tokenizer beside them on another.

use std::{panic::resume_unwind, path::Path, thread};

use antiphon_graph::{Plan, Session};
use antiphon_models::LanguageModel;
use antiphon_text::ChatFormat;
use antiphon_weights::Checkpoint;

use super::{ChatModel, SamplingOptions, runner::Runner};
use crate::{DeviceInfo, Engine, Error, budget};

impl ChatModel {
    pub(crate) fn load(
        engine: &Engine,
        path: &Path,
        checkpoint: &Checkpoint,
        device: DeviceInfo,
    ) -> Result<Self, Error> {
        let mut model = LanguageModel::describe(path, checkpoint)?;
        if let Some(context) = engine.context.filter(|context| !(2..=model.context).contains(context)) {
            return Err(Error::Options(format!(
                "this model's context can be from 2 to {} tokens, not {context}",
                model.context
            )));
        }
        let metadata = checkpoint.metadata();
        let stored_sampling = SamplingOptions::stored(path, metadata)?;
        let read_format = || match metadata {
            Some(metadata) => ChatFormat::from_gguf(metadata).inspect(|_| metadata.release()),
            None => ChatFormat::from_folder(path),
        };
        let (format, (runner, context)) = if engine.memory_budget.is_some() || engine.threads == 1 {
            // A budget counts what the process already holds.
            (read_format()?, start(engine, &model, &device)?)
        } else {
            thread::scope(|scope| {
                let format = scope.spawn(read_format);
                let started = start(engine, &model, &device);
                Ok::<_, Error>((format.join().unwrap_or_else(|panic| resume_unwind(panic))?, started?))
            })?
        };
        // First come the tokens that end a turn, since those are the ones that a model is likely to write.
        let mut end_tokens = format.as_ref().map(ChatFormat::end_tokens).unwrap_or_default();
        model.end_tokens.retain(|token| !end_tokens.contains(token));
        end_tokens.append(&mut model.end_tokens);
        model.end_tokens = end_tokens;
        Ok(Self {
            model,
            format,
            schemas: None,
            stored_sampling,
            runner,
            context,
            adapters: Vec::new(),
            engine: engine.clone(),
            device,
        })
    }
}

/// Puts the weights on the device. Also gives the context that fits.
fn start(engine: &Engine, model: &LanguageModel, device: &DeviceInfo) -> Result<(Runner, usize), Error> {
    let (mut plan, wanted) = (Plan::new(&model.graph), engine.context.unwrap_or(model.context));
    let format = device.weight_format(engine.precision);
    let budget::Fit { context, rows } =
        budget::fit(&mut plan, device, format, engine.memory_budget, wanted, engine.context.is_some())?;
    let session = Session::new(&model.graph, device.load(&plan, engine.precision, engine.threads)?);
    Ok((Runner::new(session, rows), context))
}
