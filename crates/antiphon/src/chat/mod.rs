//! Language models. A call's messages and `options` become an order, a `generation` holds that reply's state, and the
//! `runner` steps generations through the model. `tokens` has the calls that go without a chat template.

mod generation;
mod load;
mod options;
mod penalties;
mod reply;
mod runner;
mod tokens;

use std::{
    ops::ControlFlow,
    sync::atomic::{AtomicU64, Ordering},
};

use antiphon_graph::{AdapterId, ExpertCounts};
use antiphon_models::LanguageModel;
use antiphon_text::{ChatFormat, Message, Prompt, ReplyParser, Request, SchemaCompiler, Thinking, Vocabulary};
use generation::Order;
pub use options::{ChatOptions, SamplingOptions};
pub use reply::{ChatEvent, Finish, Reply};
use runner::Runner;
pub use tokens::{MAX_PROMPTS, Route};

use crate::{DeviceInfo, Engine, Error, Precision};

/// A LoRA adapter that a [`ChatModel`] has loaded. Name it in [`ChatOptions::adapter`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Adapter(u64);

/// A language model, loaded on a device. Make one with [`Engine::chat_model`].
///
/// It keeps no conversation: each call takes all the messages. It does keep the state of the last call, and computes
/// only the part of a prompt that differs.
pub struct ChatModel {
    model: LanguageModel,
    format: Option<ChatFormat>,
    schemas: Option<SchemaCompiler>,
    stored_sampling: SamplingOptions,
    runner: Runner,
    context: usize,
    adapters: Vec<(Adapter, AdapterId)>,
    engine: Engine,
    device: DeviceInfo,
}

impl ChatModel {
    /// Writes the model's next turn.
    pub fn chat(&mut self, messages: &[Message], options: &ChatOptions) -> Result<Reply, Error> {
        self.stream(messages, options, |_| ControlFlow::Continue(()))
    }

    /// Writes the model's next turn, and tells `report` as it goes. Return [`ControlFlow::Break`] to stop early, with
    /// the reply so far.
    pub fn stream(
        &mut self,
        messages: &[Message],
        options: &ChatOptions,
        mut report: impl FnMut(ChatEvent) -> ControlFlow<()>,
    ) -> Result<Reply, Error> {
        let order = self.turn(messages, options)?;
        Ok(self.generate(vec![order], options.adapter, &mut |_, event| report(event))?.remove(0))
    }

    /// Gives the error that a reply would, if any, without running the model.
    pub fn check(&mut self, messages: &[Message], options: &ChatOptions) -> Result<(), Error> {
        self.adapter_id(options.adapter)?;
        self.turn(messages, options).map(drop)
    }

    /// The tokens that the model would read for these messages.
    pub fn prompt_tokens(&self, messages: &[Message], options: &ChatOptions) -> Result<Vec<u32>, Error> {
        Ok(self.prompt(messages, options)?.tokens)
    }

    /// Loads a PEFT adapter, by folder or Hub id, beside the model's own weights.
    pub fn load_adapter(&mut self, name: &str) -> Result<Adapter, Error> {
        // Counted across models, so that one model's adapter cannot pass for another's.
        static LOADED: AtomicU64 = AtomicU64::new(0);
        let id = self.runner.session.attach(&self.model.adapter(&self.engine.locate_adapter(name)?)?)?;
        let adapter = Adapter(LOADED.fetch_add(1, Ordering::Relaxed));
        self.adapters.push((adapter, id));
        Ok(adapter)
    }

    /// Frees an adapter. Naming it afterwards is an error.
    pub fn drop_adapter(&mut self, adapter: Adapter) {
        self.adapters.extract_if(.., |(known, _)| *known == adapter).for_each(|(_, id)| self.runner.session.detach(id));
    }

    /// Makes the next call compute all of its prompt.
    pub fn forget(&mut self) {
        self.runner.forget();
    }

    /// The most tokens of a prompt and its reply.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Token ids are below this.
    pub fn vocabulary_size(&self) -> usize {
        self.model.vocabulary
    }

    /// The hits and misses of the expert cache since loading. `None` if all weights are in memory.
    pub fn expert_counts(&self) -> Option<ExpertCounts> {
        self.runner.session.expert_counts()
    }

    /// The device that it runs on.
    pub fn device(&self) -> &DeviceInfo {
        &self.device
    }

    /// The precision of the weights that were not quantised already. Never [`Precision::Auto`].
    pub fn precision(&self) -> Precision {
        self.device.resolve(self.engine.precision)
    }

    /// Its CPU threads.
    pub fn threads(&self) -> usize {
        self.engine.threads
    }

    fn format(&self) -> Result<&ChatFormat, Error> {
        self.format
            .as_ref()
            .ok_or_else(|| Error::Model("this model has no tokenizer, so it takes only token ids".into()))
    }

    fn prompt(&self, messages: &[Message], options: &ChatOptions) -> Result<Prompt, Error> {
        options.check()?;
        let ChatOptions { tools, thinking, json_schema, .. } = options;
        let request =
            Request { messages, tools, thinking: *thinking, constrained: json_schema.is_some(), context: self.context };
        let prompt = self.format()?.prompt(&request)?;
        self.check_tokens(&prompt.tokens, self.context)
            .map_err(|cause| Error::Model(format!("the tokenizer does not belong to this model: {cause}")))?;
        Ok(prompt)
    }

    fn adapter_id(&self, adapter: Option<Adapter>) -> Result<Option<AdapterId>, Error> {
        let find = |adapter| self.adapters.iter().find(|(known, _)| *known == adapter).map(|&(_, id)| id);
        let stale = || Error::Options("the adapter was dropped, or belongs to another model".into());
        adapter.map(|adapter| find(adapter).ok_or_else(stale)).transpose()
    }

    fn turn(&mut self, messages: &[Message], options: &ChatOptions) -> Result<Order, Error> {
        let prompt = self.prompt(messages, options)?;
        let parser = self.format()?.parser(&prompt, &options.tools, &options.stop);
        // Stopping for a snapshot costs a pass over the weights, and a cache alone can be cut back anywhere.
        let is_recurrent = !self.model.graph.states().is_empty();
        let snapshot = is_recurrent.then_some(prompt.lasting.min(prompt.tokens.len() - 1));
        Ok(Order { snapshot, ..self.order(prompt.tokens, prompt.thinking, parser, options)? })
    }

    fn order(
        &mut self,
        prompt: Vec<u32>,
        thinking: Thinking,
        parser: ReplyParser,
        options: &ChatOptions,
    ) -> Result<Order, Error> {
        self.check_tokens(&prompt, self.context - 1)?;
        let mut max_tokens = options.max_tokens.unwrap_or(usize::MAX).min(self.context - prompt.len());
        let is_forced = !options.forced_tokens.is_empty();
        if is_forced {
            self.check_tokens(&options.forced_tokens, usize::MAX)?;
            max_tokens = max_tokens.min(options.forced_tokens.len());
        }
        let sampling = options.sampling.or_defaults(self.stored_sampling, &self.model, thinking != Thinking::Off);
        sampling.check().map_err(|cause| Error::Model(format!("in the model's own settings, {cause}; set another")))?;
        if self.schemas.is_none() && options.json_schema.is_some() {
            self.schemas =
                Some(SchemaCompiler::new(self.format()?.tokenizer(), self.model.vocabulary, &self.model.end_tokens)?);
        }
        let schema = self.schemas.as_ref().zip(options.json_schema.as_ref());
        Ok(Order {
            prompt,
            snapshot: None,
            max_tokens,
            end_tokens: if options.ignore_end { Vec::new() } else { self.model.end_tokens.clone() },
            forced_tokens: options.forced_tokens.clone(),
            sampling,
            // Short enough to copy, and for any reader of JSON to keep exactly.
            seed: options.seed.unwrap_or_else(|| fastrand::u32(..).into()),
            parser,
            constraint: schema
                .map(|(schemas, schema)| schemas.compile(schema, thinking == Thinking::Opened))
                .transpose()?,
        })
    }

    fn generate(
        &mut self,
        orders: Vec<Order>,
        adapter: Option<Adapter>,
        report: &mut dyn FnMut(usize, ChatEvent) -> ControlFlow<()>,
    ) -> Result<Vec<Reply>, Error> {
        let (adapter, no_text) = (self.adapter_id(adapter)?, Vocabulary::default());
        let vocabulary = self.format.as_ref().map_or(&no_text, |format| format.tokenizer().vocabulary());
        self.runner.generate(self.model.programs.generate, orders, adapter, vocabulary, report)
    }
}
