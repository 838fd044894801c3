//! The options that name a model.

use std::path::Path;

use anyhow::Result;
use clap::Args;
use skein_model::{Checkpoint, Lora, Tokenizer};

use crate::hub::{self, Wanted};
use crate::output;

/// What RWKV-PEFT trains with unless it is told otherwise.
const USUAL_ALPHA: f32 = 32.;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct ModelArgs {
    /// A file or folder, OWNER/REPO[/FILE] on Hugging Face, a size such as 1.5b, random:SIZE, or the built-in `tiny`.
    /// NAME= before it gives the model that name
    #[arg(long, default_value = Checkpoint::BUILT_IN)]
    pub(crate) model: String,

    /// A vocabulary file, a tokenizer.json, `world`, or `bytes` for id = byte [default: the model's own, if known]
    #[arg(long)]
    pub(crate) tokenizer: Option<String>,

    /// A LoRA to merge into the model: a file, a folder, or a name on Hugging Face
    #[arg(long)]
    pub(crate) lora: Option<String>,

    /// The LoRA's strength, as alpha / rank [default: what it was saved with, or else 32]
    #[arg(long, value_name = "ALPHA", allow_negative_numbers = true)]
    pub(crate) lora_alpha: Option<f32>,
}

impl ModelArgs {
    /// Blocks while files are downloaded.
    pub(crate) fn open(&self) -> Result<(Checkpoint, Option<Tokenizer>)> {
        anyhow::ensure!(self.lora.is_some() || self.lora_alpha.is_none(), "--lora-alpha has no effect without --lora");
        let (name, source) = self.name_and_source();
        let mut model = match hub::fetch(source, Wanted::Weights)? {
            Some(fetched) => Checkpoint::open(&fetched.path)?.named(fetched.name),
            None => Checkpoint::open(source)?,
        };
        if let Some(spec) = &self.lora {
            let lora = Lora::open(&on_this_machine(spec, Wanted::Weights)?)?;
            let alpha = self.lora_alpha.or(lora.alpha());
            model = model.merged(&lora, alpha.unwrap_or(USUAL_ALPHA))?;
            if alpha.is_none() {
                output::note(format_args!("The LoRA does not store its alpha. Using {USUAL_ALPHA}; see --lora-alpha."));
            }
        }
        let tokenizer = Tokenizer::for_model(&model, self.tokenizer_spec()?.as_deref())?;
        if let Some(name) = name {
            model = model.named(name.to_owned());
        }
        Ok((model, tokenizer))
    }

    /// Splits `NAME=SOURCE`, unless all of it is a path that exists.
    fn name_and_source(&self) -> (Option<&str>, &str) {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        match self.model.split_once('=') {
            Some((name, source))
                if !name.is_empty() && name.bytes().all(is_plain) && !Path::new(&self.model).exists() =>
            {
                (Some(name), source)
            }
            _ => (None, &self.model),
        }
    }

    /// A tokenizer that is named without a model need not fit the built-in one.
    pub(crate) fn open_tokenizer(&self) -> Result<Option<Tokenizer>> {
        if self.model == Checkpoint::BUILT_IN
            && let Some(spec) = self.tokenizer_spec()?
        {
            return Ok(Some(Tokenizer::open(&spec)?));
        }
        Ok(self.open()?.1)
    }

    fn tokenizer_spec(&self) -> Result<Option<String>> {
        self.tokenizer.as_deref().map(|spec| on_this_machine(spec, Wanted::Tokenizer)).transpose()
    }
}

fn on_this_machine(spec: &str, wanted: Wanted) -> Result<String> {
    Ok(hub::fetch(spec, wanted)?.map_or(spec.into(), |fetched| fetched.path))
}
