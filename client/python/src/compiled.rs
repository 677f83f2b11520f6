//! A verified program, on its way to XML, a plan file or a server.

use collsynth_formats::msccl_xml::{ExportOptions, export};
use collsynth_model::{Program, Request};
use collsynth_proto::encode_plan;
use collsynth_target::{Pricing, target_of};
use collsynth_verify::{Verified, verify};
use pyo3::prelude::*;

use crate::bad_value;
use crate::topology::Wired;

#[pyclass(frozen)]
pub struct Compiled(pub Verified<Program>);

impl Compiled {
    pub fn request(&self, machine: &Wired, size: u64, runtime: &str) -> PyResult<Request> {
        let runtime = runtime.parse().map_err(bad_value)?;
        let request =
            Request::new(machine.0.clone(), self.0.collective.clone(), size).map_err(bad_value)?;
        Ok(Request { in_place: self.0.in_place, runtime, ..request })
    }
}

#[pymethods]
impl Compiled {
    /// The file, and warnings.
    fn xml(
        &self,
        label: String,
        runtime: Option<&str>,
        sizes: (u64, u64),
    ) -> PyResult<(String, Vec<String>)> {
        let runtime = runtime.map(str::parse).transpose().map_err(bad_value)?;
        let exported = export(&self.0, &ExportOptions { runtime, sizes: sizes.0..=sizes.1, label })
            .map_err(bad_value)?;
        let mut warnings = exported.warnings;
        warnings.extend(exported.obstacles.iter().map(ToString::to_string));
        let properties = self.0.properties();
        warnings
            .extend((!properties.keeps_input).then(|| "the program overwrites its input".into()));
        warnings.extend(
            (!properties.same_sum_order)
                .then(|| "ranks add in different orders, so their floats can differ".into()),
        );
        Ok((exported.xml, warnings))
    }

    fn plan_file(
        &self,
        name: &str,
        machine: &Wired,
        size: u64,
        runtime: &str,
    ) -> PyResult<Vec<u8>> {
        let request = self.request(machine, size, runtime)?;
        let pricing = Pricing::new(&request, target_of(request.runtime));
        let plan = pricing.price(Program::clone(&self.0), name).map_err(bad_value)?;
        Ok(encode_plan(&verify(plan).map_err(bad_value)?))
    }
}
