//! `collsynth._native`, the Rust half of the Python package. `collsynth/_native.pyi` gives its types.
//!
//! Internal to collsynth: this interface may change in any release.

mod client;
mod compiled;
mod definition;
mod launch;
mod reference;
mod topology;
mod tracer;

use pyo3::create_exception;
use pyo3::exceptions::{PyException, PyOSError, PyValueError};
use pyo3::prelude::*;

create_exception!(
    collsynth,
    ProgramError,
    PyException,
    "A program is wrong. The message names its line."
);
create_exception!(
    collsynth,
    ServerError,
    PyOSError,
    "A call has failed, with a `code` and a `reason`."
);

fn bad_value(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("ProgramError", module.py().get_type::<ProgramError>())?;
    module.add("ServerError", module.py().get_type::<ServerError>())?;
    module.add_class::<client::Connection>()?;
    module.add_class::<client::Watch>()?;
    module.add_class::<compiled::Compiled>()?;
    module.add_class::<reference::Ref>()?;
    module.add_class::<topology::Wired>()?;
    module.add_class::<tracer::Tracer>()?;
    module.add_function(wrap_pyfunction!(launch::launch, module)?)?;
    module.add_function(wrap_pyfunction!(topology::parse_size, module)?)
}
