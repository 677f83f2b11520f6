//! Which methods a request leaves open.

use collsynth_model::{Kind, Request, Sketch};

use crate::sketch::{self, Sketched};
use crate::{SynthesisError, quick};

/// The exact search with all its solvers, with Z3 alone, and with HiGHS alone.
pub const EXACT_METHODS: [&str; 3] = ["exact", "smt", "milp"];
/// The exact search keeps a set of ranks in one word.
pub const MOST_EXACT_GPUS: usize = u64::BITS as usize;

/// The names that `Request::method` may have.
pub fn methods() -> impl Iterator<Item = &'static str> {
    quick::METHODS.iter().chain([&sketch::METHOD]).chain(&EXACT_METHODS).copied()
}

/// Refuses what no method will take, without searching.
pub fn check_method(request: &Request) -> Result<(), SynthesisError> {
    if !Kind::STANDARD.contains(&request.collective.kind()) {
        return Err(SynthesisError::NeedsExactSearch(request.collective.name().into()));
    }
    if !request.runtime.runs(request.collective.kind()) {
        return Err(SynthesisError::NotInRuntime(request.runtime, request.collective.kind()));
    }
    if let Some(sketch) = &request.sketch {
        Sketched::new(request, sketch)?;
    }
    match &request.method {
        Some(name) if !methods().any(|known| known == name) => {
            Err(SynthesisError::UnknownMethod(name.clone()))
        }
        Some(name) if name != sketch::METHOD && request.sketch.is_some() => {
            Err(SynthesisError::IgnoresSketch(name.clone()))
        }
        Some(name) if name == sketch::METHOD => match sketch_of(request) {
            Some(_) => Ok(()),
            None => Err(SynthesisError::MethodDoesNotFit(name.clone())),
        },
        Some(name) if names_a_solver(request) && request.topology.gpus() > MOST_EXACT_GPUS => {
            Err(SynthesisError::MethodDoesNotFit(name.clone()))
        }
        _ => Ok(()),
    }
}

pub fn names_a_solver(request: &Request) -> bool {
    request.method.as_deref().is_some_and(|method| !quick::METHODS.contains(&method))
}

pub fn sketch_of(request: &Request) -> Option<Sketch> {
    request.sketch.clone().or_else(|| sketch::derive(request))
}
