//! Gets the programs to run, from a file or a server, and verifies them.

use std::path::Path;

use anyhow::{Context, anyhow};
use collsynth_client::{Client, ConnectOptions};
use collsynth_formats::input::{self, MAX_FILE_BYTES};
use collsynth_formats::msccl_xml::{self, ImportError, ImportOptions};
use collsynth_model::{Kind, PlanId, Program, Rank, Topology, printable};
use collsynth_verify::{Fault, Verified, verify};

use crate::Failure;

#[derive(clap::Args)]
pub struct Source {
    /// A plan file, an MSCCL XML file, or the id of a plan on the server (its start is enough)
    #[arg(value_name = "FILE|ID")]
    name: String,
    /// What an XML file computes, if the file does not say
    #[arg(long, value_name = "NAME")]
    collective: Option<Kind>,
    /// The root of an XML file's collective
    #[arg(short, long, value_name = "RANK")]
    root: Option<Rank>,
    /// The server: HOST:PORT, or https://HOST:PORT
    #[arg(long, env = "COLLSYNTH_SERVER", value_name = "URL")]
    server: Option<String>,
    #[command(flatten)]
    connect: ConnectOptions,
}

pub struct Loaded {
    /// One, or two for an XML file that is both out of place and in place.
    pub programs: Vec<Verified<Program>>,
    /// For a plan: its id, and the size that it was made for.
    pub plan: Option<(PlanId, u64)>,
    /// For a plan: the wiring that it was made for.
    pub topology: Option<Topology>,
    /// False for an XML file whose collective is unknown, so that no output can be checked.
    pub has_definition: bool,
}

impl Source {
    pub fn load(&self) -> Result<Loaded, Failure> {
        let bytes = self.bytes()?;
        if collsynth_proto::is_plan_file(&bytes) { self.plan(&bytes) } else { self.xml(&bytes) }
    }

    fn bytes(&self) -> Result<Vec<u8>, Failure> {
        let name = &self.name;
        if Path::new(name).exists() || !name.trim().chars().all(|c| c.is_ascii_hexdigit()) {
            let context = || format!("cannot read {name}");
            return input::read_bytes(name, MAX_FILE_BYTES)
                .with_context(context)
                .map_err(Failure::BadInput);
        }
        let Some(server) = self.server.as_deref().filter(|url| !url.trim().is_empty()) else {
            return Err(Failure::BadInput(anyhow!(
                "there is no file {name}. To pull the plan with this id, pass --server"
            )));
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| Failure::CouldNotFinish(error.into()))?;
        let fetch = async { Client::connect(server, &self.connect).await?.fetch_plan(name).await };
        runtime.block_on(fetch).map_err(|error| {
            let blame =
                if error.is_bad_request() { Failure::BadInput } else { Failure::CouldNotFinish };
            blame(error.into())
        })
    }

    fn plan(&self, bytes: &[u8]) -> Result<Loaded, Failure> {
        let plan = collsynth_proto::decode_plan(bytes).map_err(|error| self.bad(error))?;
        let collective = &plan.program.collective;
        let (kind, root) = (collective.kind(), collective.root());
        if self.collective.is_some_and(|given| given != kind) {
            return Err(self.bad(anyhow!("this plan is for {}", collective.name())));
        }
        if kind.has_root() && self.root.is_some_and(|given| given != root) {
            return Err(self.bad(anyhow!("this plan is for root {root}")));
        }
        if plan.program.legs.is_some() {
            eprintln!(
                "note: this plan crosses a network. Here our kernel also makes NCCL's moves, so its time says little"
            );
        }
        Ok(Loaded {
            plan: Some((PlanId::of(bytes), plan.request.size)),
            topology: Some(plan.request.topology),
            programs: vec![self.verified(plan.program)?],
            has_definition: true,
        })
    }

    fn xml(&self, bytes: &[u8]) -> Result<Loaded, Failure> {
        let text = input::text(bytes);
        if !msccl_xml::is_msccl_xml(&text) {
            return Err(self.bad(anyhow!("this is neither a plan file nor MSCCL XML")));
        }
        let options = ImportOptions { collective: self.collective, root: self.root };
        let imported = msccl_xml::import(&text, &options).map_err(|error| match error {
            ImportError::Wrong(_) => self.wrong(error),
            _ => self.bad(error),
        })?;
        for assumption in &imported.assumptions {
            eprintln!("assumed: {}", printable(assumption));
        }
        let programs = imported.programs.into_iter().map(|program| self.verified(program));
        let programs = programs.collect::<Result<_, _>>()?;
        Ok(Loaded { programs, plan: None, topology: None, has_definition: imported.has_definition })
    }

    fn verified(&self, program: Program) -> Result<Verified<Program>, Failure> {
        verify(program).map_err(|fault| match fault {
            Fault::TooLarge { .. } => Failure::CouldNotFinish(fault.into()),
            _ => self.wrong(fault),
        })
    }

    fn bad(&self, error: impl Into<anyhow::Error>) -> Failure {
        Failure::BadInput(error.into().context(self.name.clone()))
    }

    fn wrong(&self, error: impl Into<anyhow::Error>) -> Failure {
        Failure::Wrong(error.into().context(format!("{} is wrong, so it is not run", self.name)))
    }
}
