//! Topologies and sizes, as the command line takes them.

use collsynth_formats::msccl_json::MSCCL_UNIT;
use collsynth_model::{LinkKind, Topology};
use collsynth_topology as topology;
use collsynth_topology::Options;
use pyo3::prelude::*;

use crate::bad_value;

#[pyclass(frozen)]
pub struct Wired(pub Topology);

#[pymethods]
impl Wired {
    /// `source` is a name or a path.
    #[staticmethod]
    fn load(
        source: &str,
        nodes: Option<usize>,
        gpus: Vec<usize>,
        without_links: Vec<(usize, usize)>,
    ) -> PyResult<Self> {
        let gpus = if gpus.is_empty() { Vec::new() } else { vec![gpus] };
        let options = Options { nodes, gpus, without_links, ..Options::default() };
        Ok(Self(topology::load(source, &options).map_err(bad_value)?.topology))
    }

    #[staticmethod]
    fn parse(text: &str) -> PyResult<Self> {
        Ok(Self(topology::parse(text, &Options::default()).map_err(bad_value)?.topology))
    }

    /// As in msccl-tools: by destination and then by source, in its units.
    fn links(&self, only_nvlink: bool) -> Vec<Vec<u32>> {
        let units = |from, to| {
            let route = self
                .0
                .route(from, to)
                .filter(|route| !only_nvlink || route.kind == LinkKind::Nvlink);
            route.map_or(0, |route| (route.bandwidth / MSCCL_UNIT).round().max(1.0) as u32)
        };
        let gpus = 0..self.0.gpus();
        gpus.clone().map(|to| gpus.clone().map(|from| units(from, to)).collect()).collect()
    }
}

#[pyfunction]
pub fn parse_size(text: &str) -> PyResult<u64> {
    collsynth_model::parse_size(text).map_err(bad_value)
}
