//! `cache export` and `cache import`, and the file between them.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use collsynth_client::v1::item::Content;
use collsynth_client::{Code, retry, v1};
use collsynth_model::PlanId;
use futures::TryStreamExt;
use prost::Message;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::output::{print_json, spinner};
use crate::remote::{RESTART_TIME, ServerArguments};

const KIND: &[u8] = b"collsynth cache ";
const VERSION: &[u8] = b"1\n";

#[derive(clap::Args)]
pub struct FileArguments {
    file: PathBuf,
    #[command(flatten)]
    server: ServerArguments,
}

#[derive(Default)]
struct Counts {
    plans: usize,
    pins: usize,
    bans: usize,
    verdicts: usize,
}

impl Counts {
    fn add(&mut self, item: &v1::Item) {
        if let Some(Content::Plan(plan)) = &item.content {
            self.plans += 1;
            self.pins += usize::from(plan.pinned);
            self.verdicts += plan.verdicts.len();
        } else {
            self.bans += 1;
        }
    }

    fn print(&self, deed: &str, json: bool) {
        let Self { plans, pins, bans, verdicts } = self;
        if json {
            print_json(
                &json!({ "plans": plans, "pins": pins, "bans": bans, "verdicts": verdicts }),
            );
        } else {
            println!("{deed} plans: {plans}, pins: {pins}, bans: {bans}, verdicts: {verdicts}");
        }
    }
}

/// The file appears only once it is whole.
pub async fn export(FileArguments { file, server }: FileArguments, json: bool) -> Outcome {
    let unwritable = || format!("cannot write {}", file.display());
    if file.exists() && !file.is_file() {
        return Err(anyhow!("{}: it is not a plain file", unwritable())).bad_input();
    }
    let draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(Path::new("")));
    let draft = draft.with_context(unwritable).bad_input()?;
    let (mut output, mut hash) = (BufWriter::new(draft.as_file()), Sha256::new());
    let mut write = |bytes: &[u8]| {
        hash.update(bytes);
        output.write_all(bytes).with_context(unwritable).could_not_finish()
    };
    let (mut items, mut counts) = (server.connect().await?.items().await?, Counts::default());
    write(&[KIND, VERSION].concat())?;
    while let Some(item) = items.try_next().await? {
        counts.add(&item);
        write(&(item.encoded_len() as u64).to_le_bytes())?;
        write(&item.encode_to_vec())?;
    }
    write(&0u64.to_le_bytes())?;
    let ended = output.write_all(&hash.finalize()).and_then(|()| output.flush());
    drop(output);
    let ended = ended.and_then(|()| draft.as_file().sync_all());
    ended.and_then(|()| Ok(draft.persist(&file)?)).with_context(unwritable).could_not_finish()?;
    counts.print("exported", json);
    Ok(Answer::Done)
}

/// An item that the server refuses costs only itself.
pub async fn import(FileArguments { file, server }: FileArguments, json: bool) -> Outcome {
    let unreadable = || format!("cannot read {}", file.display());
    // Nothing of a damaged file is sent.
    let mut check = Reader::open(&file).with_context(unreadable).bad_input()?;
    while check.next().with_context(unreadable).bad_input()?.is_some() {}

    let mut reader = Reader::open(&file).with_context(unreadable).bad_input()?;
    let (client, mut counts, mut refused) = (server.connect().await?, Counts::default(), 0);
    let progress = spinner("importing".to_owned());
    while let Some(item) = reader.next().with_context(unreadable).bad_input()? {
        match retry(RESTART_TIME, || client.import_item(item.clone())).await {
            Ok(()) => counts.add(&item),
            Err(error) if is_about_the_item(error.code()) => {
                refused += usize::from(error.reason().as_deref() != Some("PLAN_BANNED"));
                let name = match &item.content {
                    Some(Content::Plan(plan)) => {
                        format!("plan {:.12}", PlanId::of(&plan.file).to_string())
                    }
                    _ => "a ban".into(),
                };
                let why = collsynth_model::printable(&error.to_string());
                progress.suspend(|| eprintln!("warning: {name} is left out: {why}"));
            }
            Err(error) => return Err(error.into()),
        }
    }
    drop(progress);
    if refused > 0 {
        return Err(Failure::BadInput(anyhow!(
            "the server refused {refused} of the items, and took the rest"
        )));
    }
    counts.print("imported", json);
    Ok(Answer::Done)
}

fn is_about_the_item(code: Code) -> bool {
    matches!(code, Code::InvalidArgument | Code::FailedPrecondition | Code::OutOfRange)
}

struct Reader {
    file: BufReader<File>,
    hash: Sha256,
}

impl Reader {
    fn open(path: &Path) -> anyhow::Result<Self> {
        ensure!(path.metadata()?.is_file(), "it is not a plain file");
        let mut reader = Self { file: BufReader::new(File::open(path)?), hash: Sha256::new() };
        let kind = reader.take(KIND.len() as u64);
        ensure!(kind.is_ok_and(|kind| kind == KIND), "`cache export` has not written it");
        ensure!(reader.take(VERSION.len() as u64)? == VERSION, "a later release has written it");
        Ok(reader)
    }

    fn take(&mut self, length: u64) -> anyhow::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if (&mut self.file).take(length).read_to_end(&mut bytes)? as u64 != length {
            bail!("it is cut short or damaged");
        }
        self.hash.update(&bytes);
        Ok(bytes)
    }

    /// `None` at the end, if the checksum is right.
    fn next(&mut self) -> anyhow::Result<Option<v1::Item>> {
        let length = u64::from_le_bytes(self.take(8)?[..].try_into()?);
        if length > 0 {
            return Ok(Some(v1::Item::decode(&self.take(length)?[..]).context("it is damaged")?));
        }
        let sum = self.hash.finalize_reset();
        ensure!(self.take(sum.len() as u64)? == sum[..], "it is damaged");
        ensure!(self.take(1).is_err(), "more follows its end");
        Ok(None)
    }
}
