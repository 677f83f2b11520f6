//! `export`: writes a verified program in another tool's format.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::anyhow;
use collsynth_formats::msccl_json::write_algorithm;
use collsynth_formats::msccl_xml::{self, ExportError, ExportOptions, Imported};
use collsynth_model::{Kind, Runtime, format_size, parse_size};
use serde_json::{Value, json};

use super::check::{explain, verified};
use super::source::{Source, SourceArguments, Wrong};
use super::summary::extend;
use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::output::{print_json, write_file};

#[derive(clap::Args)]
pub struct Arguments {
    /// The format to write
    #[arg(long)]
    format: Format,
    /// The file to write, or - for stdout
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Write XML that msccl, azure or rccl can load, or refuse
    #[arg(long, value_name = "NAME")]
    runtime: Option<Runtime>,
    /// The sizes at which the runtime should choose this XML [default: an XML file's own, or 0..1T]
    #[arg(long, value_name = "MIN..MAX", value_parser = parse_sizes)]
    sizes: Option<RangeInclusive<u64>>,
    /// Every call of this collective has the file's root. The runtimes do not check that
    #[arg(long)]
    same_root: bool,
    #[command(flatten)]
    source: SourceArguments,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// Thread blocks and steps, for the MSCCL runtimes
    MscclXml,
    /// The schedule, as an algorithm of msccl-tools
    MscclJson,
}

struct Converted {
    text: String,
    warnings: Vec<String>,
    /// What `--json` adds for this format.
    fields: Value,
}

type Conversion = Result<Result<Converted, Wrong>, Failure>;

pub fn run(arguments: &Arguments, json: bool) -> Outcome {
    if json && arguments.output == *"-" {
        return Err(anyhow!("--json and `-o -` cannot share stdout")).bad_input();
    }
    let converted = match arguments.source.load()? {
        Ok(source) => arguments.convert(source)?,
        Err(wrong) => Err(wrong),
    };
    let Converted { text, warnings, fields } = match converted {
        Ok(converted) => converted,
        Err(wrong) => {
            eprintln!("not exported: {}", wrong.0);
            if json {
                print_json(&wrong.to_json());
            }
            return Ok(Answer::No);
        }
    };
    write_file(&arguments.output, text.as_bytes())?;
    warnings.iter().for_each(|text| eprintln!("warning: {text}"));
    if json {
        let mut result = json!({ "ok": true, "file_bytes": text.len(), "warnings": warnings });
        extend(&mut result, fields);
        print_json(&result);
    }
    Ok(Answer::Done)
}

impl Arguments {
    fn convert(&self, source: Source) -> Conversion {
        match self.format {
            Format::MscclXml if has_root(&source) && !self.same_root => Err(anyhow!(
                "the runtimes would run this file for a call with any root, and give wrong data: \
                 pass --same-root if every call has the file's root"
            ))
            .bad_input(),
            Format::MscclXml => {
                let options = self.xml_options(&source);
                to_xml(&source.into_plain(self.runtime)?, &options)
            }
            Format::MscclJson if self.runtime.is_some() || self.sizes.is_some() => {
                Err(anyhow!("--runtime and --sizes go only with msccl-xml")).bad_input()
            }
            Format::MscclJson => to_json(source),
        }
    }

    fn xml_options(&self, source: &Source) -> ExportOptions {
        let widest = ExportOptions::default().sizes;
        let sizes = match (&self.sizes, source) {
            (Some(sizes), _) => sizes.clone(),
            (None, Source::Xml(imported)) => own_sizes(imported, widest),
            (None, _) => widest,
        };
        ExportOptions { runtime: self.runtime, sizes, label: source.name() }
    }
}

fn has_root(source: &Source) -> bool {
    source.programs()[0].collective.kind().has_root()
}

fn to_json(source: Source) -> Conversion {
    let Source::Plan { plan, .. } = source else {
        return Err(anyhow!("only a plan can be exported as msccl-json")).bad_input();
    };
    let warnings = Vec::from_iter((plan.request.collective.kind() == Kind::Allreduce).then(|| {
        "msccl-tools loads this, but its ncclize miscompiles an allreduce: make the XML here".into()
    }));
    let text = match verified(*plan)? {
        Ok(plan) => write_algorithm(&plan).bad_input()?,
        Err(fault) => return Ok(Err(Wrong(fault.to_string()))),
    };
    Ok(Ok(Converted { text, warnings, fields: json!({}) }))
}

fn to_xml(source: &Source, options: &ExportOptions) -> Conversion {
    if !source.has_definition() {
        let message = "a custom collective cannot be verified: name it with --collective";
        return Err(anyhow!(message)).bad_input();
    }
    let program = source.programs()[0];
    let program = match verified(program)? {
        Ok(program) => program,
        Err(fault) => return Ok(Err(explain(source, program, &fault))),
    };
    let exported = match msccl_xml::export(&program, options) {
        Ok(exported) => exported,
        Err(error @ (ExportError::NoDialect(_) | ExportError::NoSizes)) => {
            return Err(error).bad_input();
        }
        Err(refusal) => return Ok(Err(Wrong(refusal.to_string()))),
    };
    let obstacles = exported.obstacles.iter().map(ToString::to_string);
    let mut warnings: Vec<_> = obstacles.chain(exported.warnings).collect();
    warnings.extend(msccl_xml::left_to_nccl(&program));
    if let Source::Plan { plan, .. } = source
        && !program.divides(plan.request.size)
    {
        warnings.push(format!(
            "so they would not run this plan at its own size of {}: plan again with --runtime {}",
            format_size(plan.request.size),
            options.runtime.map_or("msccl, azure or rccl", Runtime::name)
        ));
    }
    let (least, most) = exported.sizes.into_inner();
    Ok(Ok(Converted {
        warnings,
        fields: json!({ "min_size": least, "max_size": most, "count_multiple": program.chunks }),
        text: exported.xml,
    }))
}

/// A `maxBytes` of 0 means no limit.
fn own_sizes(imported: &Imported, widest: RangeInclusive<u64>) -> RangeInclusive<u64> {
    let most = imported.max_bytes.filter(|&bytes| bytes > 0);
    imported.min_bytes.unwrap_or(*widest.start())..=most.unwrap_or(*widest.end())
}

fn parse_sizes(text: &str) -> anyhow::Result<RangeInclusive<u64>> {
    let (least, most) = text.split_once("..").ok_or(anyhow!("write a range, such as 1M..1G"))?;
    Ok(parse_size(least)?..=parse_size(most)?)
}
