//! Finds the program that a command is about: in a file, known by its content, or on a server.

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail};
use collsynth_compile::{CompileError, Options, compile};
use collsynth_formats::input::{self, MAX_FILE_BYTES};
use collsynth_formats::msccl_json::{Algorithm, read_algorithm};
use collsynth_formats::msccl_xml::{self, ImportError, ImportOptions, Imported};
use collsynth_model::{Kind, Plan, PlanId, Program, Rank, Runtime, Topology};
use collsynth_proto::{decode_plan, is_plan_file};
use collsynth_synthesize::as_plain;

use super::summary::{describe_collective, on_one_line};
use crate::failure::{Blame, Failure};
use crate::remote::ServerArguments;

#[derive(clap::Args)]
pub struct SourceArguments {
    /// A plan file, MSCCL XML, msccl-tools algorithm JSON, - for stdin, or the id of a plan on a server
    #[arg(value_name = "FILE|ID")]
    file: PathBuf,
    /// What an MSCCL XML file computes, if not what it says
    #[arg(long, value_name = "NAME")]
    collective: Option<Kind>,
    /// The root of an MSCCL XML file's collective
    #[arg(long, value_name = "R")]
    root: Option<Rank>,
    /// Take the in-place program of a file that serves both placements
    #[arg(long)]
    in_place: bool,
    #[command(flatten)]
    pub server: ServerArguments,
}

/// Nothing in it is verified yet.
pub enum Source {
    Plan { id: PlanId, plan: Box<Plan> },
    Xml(Imported),
    Json { algorithm: Box<Algorithm>, program: Program },
}

/// Why a file that could be read does not compute its collective.
pub struct Wrong(pub String);

impl Source {
    /// One, or two that differ only in their placement.
    pub fn programs(&self) -> Vec<&Program> {
        match self {
            Source::Plan { plan, .. } => vec![&plan.program],
            Source::Xml(imported) => imported.programs.iter().collect(),
            Source::Json { program, .. } => vec![program],
        }
    }

    /// The same, as the MSCCL runtimes would get it.
    pub fn into_plain(self, runtime: Option<Runtime>) -> Result<Self, Failure> {
        let Source::Plan { id, plan } = self else { return Ok(self) };
        Ok(Source::Plan { id, plan: Box::new(as_plain(&plan, runtime).bad_input()?) })
    }

    /// What its author called it.
    pub fn name(&self) -> String {
        on_one_line(match self {
            Source::Plan { plan, .. } => &plan.method,
            Source::Xml(imported) => &imported.name,
            Source::Json { algorithm, .. } => &algorithm.name,
        })
    }

    /// The topology that it was made for. MSCCL XML names none.
    pub fn topology(&self) -> Option<&Topology> {
        match self {
            Source::Plan { plan, .. } => Some(&plan.request.topology),
            Source::Xml(_) => None,
            Source::Json { algorithm, .. } => Some(&algorithm.topology),
        }
    }

    /// Whether we know what the outputs should be.
    pub fn has_definition(&self) -> bool {
        !matches!(self, Source::Xml(imported) if !imported.has_definition)
    }
}

impl SourceArguments {
    pub fn load(&self) -> Result<Result<Source, Wrong>, Failure> {
        let bytes = self.read()?;
        let source = self.parse(&bytes).with_context(|| self.file.display().to_string());
        source.bad_input()
    }

    fn read(&self) -> Result<Vec<u8>, Failure> {
        let is_id = |text: &&str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_hexdigit());
        match self.file.to_str().filter(is_id).filter(|_| !self.file.exists()) {
            Some(id) => self.server.fetch_plan(id),
            None => input::read_bytes(&self.file, MAX_FILE_BYTES)
                .with_context(|| format!("cannot read {}", self.file.display()))
                .bad_input(),
        }
    }

    fn parse(&self, bytes: &[u8]) -> anyhow::Result<Result<Source, Wrong>> {
        let source = if is_plan_file(bytes) {
            Ok(Source::Plan { id: PlanId::of(bytes), plan: decode_plan(bytes)?.into() })
        } else {
            let text = &*input::text(bytes);
            if text.trim_start().starts_with('{') {
                self.parse_json(text)?
            } else if msccl_xml::is_msccl_xml(text) {
                self.parse_xml(text)?
            } else {
                bail!("this is not a plan file, MSCCL XML or msccl-tools algorithm JSON");
            }
        };
        source.iter().try_for_each(|source| self.check_flags(source))?;
        Ok(source)
    }

    fn parse_xml(&self, text: &str) -> anyhow::Result<Result<Source, Wrong>> {
        let options = ImportOptions { collective: self.collective, root: self.root };
        let mut imported = match msccl_xml::import(text, &options) {
            Err(ImportError::Wrong(reason)) => return Ok(Err(Wrong(reason))),
            imported => imported?,
        };
        imported.assumptions.iter().for_each(|text| eprintln!("assumed: {text}"));
        if self.in_place && imported.programs.len() > 1 {
            imported.programs.retain(|program| program.in_place);
        }
        Ok(Ok(Source::Xml(imported)))
    }

    fn parse_json(&self, text: &str) -> anyhow::Result<Result<Source, Wrong>> {
        let algorithm = read_algorithm(text)?;
        algorithm.warnings.iter().for_each(|text| eprintln!("warning: {text}"));
        let options = Options { in_place: self.in_place, ..Options::default() };
        match compile(&algorithm.schedule, &algorithm.topology, &options) {
            Ok(program) => Ok(Ok(Source::Json { algorithm: algorithm.into(), program })),
            Err(error @ CompileError::Chunks(_)) => Err(error.into()),
            Err(error) => Ok(Err(Wrong(error.to_string()))),
        }
    }

    /// A file that defines its own collective cannot be taken for another.
    fn check_flags(&self, source: &Source) -> anyhow::Result<()> {
        let programs = source.programs();
        let Program { collective, in_place, .. } = programs[0];
        let flags = [
            ("--collective", self.collective.is_some_and(|kind| kind != collective.kind())),
            (
                "--root",
                collective.kind().has_root() && self.root.is_some_and(|r| r != collective.root()),
            ),
            ("--in-place", self.in_place && !in_place),
        ];
        match flags.iter().find(|(_, differs)| *differs) {
            Some((flag, _)) => {
                Err(anyhow!("{flag} does not fit: this is {}", describe_collective(&programs)))
            }
            None => Ok(()),
        }
    }
}
