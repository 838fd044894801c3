//! The options that name a model.

use anyhow::Result;
use clap::Args;
use skein_model::{Checkpoint, Tokenizer};

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct ModelArgs {
    /// An RWKV-7 .pth or safetensors file, random:SIZE (0.1b to 13.3b), or the built-in `tiny`
    #[arg(long, default_value = Checkpoint::BUILT_IN)]
    pub(crate) model: String,

    /// A vocabulary file, `world`, or `bytes` for id = byte [default: the model's own, if that is known]
    #[arg(long)]
    pub(crate) tokenizer: Option<String>,
}

impl ModelArgs {
    pub(crate) fn open(&self) -> Result<(Checkpoint, Option<Tokenizer>)> {
        let model = Checkpoint::open(&self.model)?;
        let tokenizer = Tokenizer::for_model(&model, self.tokenizer.as_deref())?;
        Ok((model, tokenizer))
    }
}
