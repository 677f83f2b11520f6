//! Follows a program as Python runs it: what each chunk holds, and which line put it there.

mod blame;
mod lower;

use collsynth_compile::MAX_BUFFER_CHUNKS;
use collsynth_compile::trace::{MAX_MOVES, Passes, TraceError, TraceOptions, compile_trace};
use collsynth_model::{Arrival, Collective, Kind, MAX_RANKS, Protocol, Rank};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::compiled::Compiled;
use crate::definition::{self, Input, Value};
use crate::reference::Ref;
use crate::{ProgramError, bad_value};

/// Buffers are numbered: these two, and then each name of scratch.
pub const INPUT: usize = 0;
pub const OUTPUT: usize = 1;

type NamedBuffer = (Py<PyAny>, Vec<Vec<Input>>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub rank: Rank,
    pub buffer: usize,
    pub index: u32,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    value: Option<u32>,
    /// The last operation that wrote it, and the last that replaced what it held.
    written_by: Option<u32>,
    replaced_by: Option<u32>,
}

/// An operation, with scratch still by name.
pub struct Move {
    pub from: Place,
    pub to: Place,
    pub count: u32,
    pub arrival: Arrival,
    pub blocks: [Option<u32>; 2],
    pub channel: Option<u32>,
}

/// The code and the line number of a call.
struct Line(Py<PyAny>, usize);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Setup {
    /// `None` for a custom collective.
    kind: Option<String>,
    name: String,
    chunks: u32,
    in_place: bool,
    /// By destination, and then by source.
    links: Vec<Vec<f64>>,
    /// For a custom collective: which input chunks each rank has, and the length of the output.
    has_input: Vec<Vec<bool>>,
    output_chunks: usize,
    /// Its `get_buffer_index`, if it has one of its own.
    rename: Option<Py<PyAny>>,
}

#[pyclass]
pub struct Tracer {
    setup: Setup,
    standard: Option<Collective>,
    /// What Python calls each buffer, and back.
    names: Py<PyList>,
    numbers: Py<PyDict>,
    /// By rank and buffer. In place, the output lies in the first buffer with the input.
    cells: Vec<Vec<Vec<Cell>>>,
    lengths: [usize; 2],
    values: Vec<Value>,
    moves: Vec<(Move, Line)>,
    moved_chunks: usize,
    /// Why `chunk` last gave None.
    #[pyo3(get)]
    last_empty: Option<String>,
    caller: Py<PyAny>,
}

#[pymethods]
impl Tracer {
    #[new]
    fn new(py: Python, mut setup: Setup, input: Py<PyAny>, output: Py<PyAny>) -> PyResult<Self> {
        let ranks = setup.links.len();
        if !(1..=MAX_RANKS).contains(&ranks) || setup.links.iter().any(|row| row.len() != ranks) {
            return Err(bad_value(format!("the links must be a square of 1 to {MAX_RANKS} ranks")));
        }
        let kind = setup.kind.as_deref().map(str::parse::<Kind>).transpose().map_err(bad_value)?;
        let standard =
            kind.map(|kind| Collective::new(kind, ranks, 0)).transpose().map_err(bad_value)?;
        let lengths = match &standard {
            Some(collective) => [collective.input_parts(), collective.output_parts()]
                .map(|parts| parts * setup.chunks as usize),
            None => [setup.has_input.first().map_or(0, Vec::len), setup.output_chunks],
        };
        let longest = lengths[INPUT].max(lengths[OUTPUT]);
        if lengths.contains(&0) || longest as u64 > MAX_BUFFER_CHUNKS || longest * ranks > MAX_MOVES
        {
            return Err(bad_value(format!(
                "a buffer takes 1 to {MAX_BUFFER_CHUNKS} chunks, and those of all ranks {MAX_MOVES}"
            )));
        }
        if standard.is_some() {
            setup.has_input = vec![vec![true; lengths[INPUT]]; ranks];
        }
        let numbers = PyDict::new(py);
        numbers.set_item(&input, INPUT)?;
        numbers.set_item(&output, OUTPUT)?;
        let rows = if setup.in_place { [longest, 0] } else { lengths };
        let mut tracer = Self {
            cells: vec![rows.map(|length| vec![Cell::default(); length]).into(); ranks],
            names: PyList::new(py, [input, output])?.unbind(),
            numbers: numbers.unbind(),
            caller: py.import("sys")?.getattr("_getframe")?.unbind(),
            values: Vec::new(),
            moves: Vec::new(),
            moved_chunks: 0,
            last_empty: None,
            setup,
            standard,
            lengths,
        };
        for (rank, index) in
            (0..ranks).flat_map(|rank| (0..lengths[INPUT] as u32).map(move |index| (rank, index)))
        {
            if tracer.setup.has_input.get(rank).and_then(|row| row.get(index as usize))
                == Some(&true)
            {
                let (row, at) = tracer.locate(Place { rank, buffer: INPUT, index });
                tracer.cells[rank][row][at].value = Some(tracer.values.len() as u32);
                tracer.values.push(Value::Input((rank, index)));
            }
        }
        Ok(tracer)
    }

    fn chunk(
        this: &Bound<Self>,
        rank: i64,
        buffer: &Bound<PyAny>,
        index: i64,
        size: i64,
    ) -> PyResult<Option<Ref>> {
        let mut tracer = this.borrow_mut();
        let place = tracer.place(rank, buffer, index)?;
        let size = u32::try_from(size).ok().filter(|&size| size > 0);
        let size =
            size.ok_or_else(|| tracer.error(this.py(), "a reference needs at least one chunk"))?;
        tracer.check_range(this.py(), place, size)?;
        if tracer.cell(place).value.is_none() {
            let text = format!("{} is not written yet", tracer.describe(this.py(), place));
            tracer.last_empty = Some(tracer.located(this.py(), &text));
            return Ok(None);
        }
        Ok(Some(Ref::new(this, place, size, tracer.now())))
    }

    /// For each rank, each buffer's name and, for each of its chunks, the inputs that it adds up.
    fn contents(&self, py: Python) -> PyResult<Vec<Vec<NamedBuffer>>> {
        let of_rank = |rank: Rank| {
            let buffers = self.names.bind(py).iter().enumerate().map(|(buffer, name)| {
                let held = (0..self.length(rank, buffer))
                    .map(|index| self.inputs_at(Place { rank, buffer, index }));
                (name.unbind(), held.collect())
            });
            buffers.collect()
        };
        Ok((0..self.cells.len()).map(of_rank).collect())
    }

    /// Raises unless the outputs of a standard collective are right.
    fn check(&self, py: Python) -> PyResult<()> {
        let mistake = self.standard.as_ref().and_then(|collective| {
            definition::first_mistake(collective, self.setup.chunks, &self.values, &self.outputs())
        });
        let Some((rank, index, mistake)) = mistake else { return Ok(()) };
        let place = Place { rank, buffer: OUTPUT, index };
        let text = format!("{} {mistake}", self.describe(py, place));
        Err(ProgramError::new_err(match self.cell(place).written_by {
            Some(writer) => format!("{}: after this last write, {text}", self.line(py, writer)),
            None => self.located(py, &text),
        }))
    }

    fn compile(
        &self,
        py: Python,
        protocol: &str,
        instances: u32,
        manual: bool,
        fuse: bool,
        gather_waits: bool,
    ) -> PyResult<Compiled> {
        let protocol = Protocol::ALL.into_iter().find(|known| known.name() == protocol);
        let protocol =
            protocol.ok_or_else(|| bad_value("the protocol must be Simple, LL or LL128"))?;
        let passes = Passes { fuse, gather_waits, ..Passes::default() };
        let options = TraceOptions { protocol, instances, manual, passes };
        compile_trace(&self.trace(manual)?, &options).map(Compiled).map_err(|error| {
            ProgramError::new_err(match error {
                TraceError::Conflict(conflict) => {
                    let [later, earlier] =
                        [conflict.later, conflict.earlier].map(|index| self.line(py, index as u32));
                    format!("{later}: {conflict} (see also {earlier})")
                }
                other => other.to_string(),
            })
        })
    }
}

impl Tracer {
    /// The number of the next operation.
    pub fn now(&self) -> u32 {
        self.moves.len() as u32
    }

    pub fn name(&self, py: Python, buffer: usize) -> PyResult<Py<PyAny>> {
        Ok(self.names.bind(py).get_item(buffer)?.unbind())
    }

    /// A name that is neither the input nor the output is scratch.
    pub fn number(&self, name: &Bound<PyAny>) -> PyResult<usize> {
        let (names, numbers) = (self.names.bind(name.py()), self.numbers.bind(name.py()));
        // An enum's hash is Python code, and slow.
        if let Some(known) = [INPUT, OUTPUT]
            .into_iter()
            .find(|&known| names.get_item(known).is_ok_and(|it| it.is(name)))
        {
            return Ok(known);
        }
        if let Some(number) = numbers.get_item(name)? {
            return number.extract();
        }
        numbers.set_item(name, names.len())?;
        names.append(name)?;
        Ok(names.len() - 1)
    }

    pub fn rank(&self, py: Python, rank: i64) -> PyResult<Rank> {
        let known = usize::try_from(rank).ok().filter(|&rank| rank < self.cells.len());
        known.ok_or_else(|| {
            self.error(
                py,
                &format!("there is no rank {rank}: the last is {}", self.cells.len() - 1),
            )
        })
    }

    /// In place, a chunk has two names. This gives the one in the longer buffer, as msccl-tools does.
    pub fn place(&self, rank: i64, buffer: &Bound<PyAny>, index: i64) -> PyResult<Place> {
        let (py, rank) = (buffer.py(), self.rank(buffer.py(), rank)?);
        let (buffer, index) = match &self.setup.rename {
            Some(rename) => {
                let (buffer, index): (Bound<PyAny>, i64) =
                    rename.bind(py).call1((rank, buffer, index))?.extract()?;
                (self.number(&buffer)?, index)
            }
            None => (self.number(buffer)?, index),
        };
        let index = u32::try_from(index).ok().filter(|&index| u64::from(index) < MAX_BUFFER_CHUNKS);
        let index = index.ok_or_else(|| {
            self.error(py, &format!("an index must be from 0 to {}", MAX_BUFFER_CHUNKS - 1))
        })?;
        let place = Place { rank, buffer, index };
        let longer = match self.standard.as_ref().map(Collective::kind) {
            Some(Kind::Allgather) => OUTPUT,
            Some(Kind::Allreduce | Kind::ReduceScatter) => INPUT,
            _ => return Ok(place),
        };
        let is_shared = self.setup.in_place && buffer <= OUTPUT;
        Ok(if is_shared {
            Place { buffer: longer, index: self.locate(place).1 as u32, rank }
        } else {
            place
        })
    }

    pub fn length(&self, rank: Rank, buffer: usize) -> u32 {
        self.lengths
            .get(buffer)
            .copied()
            .or(self.cells[rank].get(buffer).map(Vec::len))
            .unwrap_or(0) as u32
    }

    pub fn inputs_at(&self, place: Place) -> Vec<Input> {
        let most = self.cells.len() * self.lengths[INPUT];
        self.cell(place)
            .value
            .map_or(Vec::new(), |value| definition::inputs_of(&self.values, value, most))
    }

    /// Raises if something has taken the place of a reference's chunks since it was made.
    pub fn check_fresh(&self, py: Python, first: Place, count: u32, made_at: u32) -> PyResult<()> {
        for place in (0..count).map(|offset| Place { index: first.index + offset, ..first }) {
            let cell = self.cell(place);
            if cell.value.is_none() {
                return Err(
                    self.error(py, &format!("{} is not written yet", self.describe(py, place)))
                );
            }
            if let Some(writer) = cell.replaced_by.filter(|&writer| writer >= made_at) {
                let (chunk, line) = (self.describe(py, place), self.line(py, writer));
                return Err(self.error(
                    py,
                    &format!("the reference to {chunk} is stale: {line} has overwritten it"),
                ));
            }
        }
        Ok(())
    }

    /// Returns false for a copy of chunks onto themselves, which does nothing.
    pub fn record(&mut self, py: Python, moved: Move) -> PyResult<bool> {
        let Move { from, to, count, arrival, .. } = moved;
        if from.rank != to.rank && self.setup.links[to.rank][from.rank] <= 0.0 {
            return Err(self.error(
                py,
                &format!("the topology has no link from rank {} to rank {}", from.rank, to.rank),
            ));
        }
        self.check_range(py, to, count)?;
        let ((from_row, source), (to_row, target)) = (self.locate(from), self.locate(to));
        if (from.rank, from_row) == (to.rank, to_row) && source.abs_diff(target) < count as usize {
            if source == target && arrival == Arrival::Copy {
                return Ok(false);
            }
            return Err(self.error(py, "the source and the destination overlap"));
        }
        self.moved_chunks += count as usize;
        if self.moved_chunks > MAX_MOVES {
            return Err(self.error(py, &format!("a program may move {MAX_MOVES} chunks")));
        }
        let (now, rows) = (self.now(), &mut self.cells[to.rank]);
        rows.resize(rows.len().max(to_row + 1), Vec::new());
        let length = rows[to_row].len().max(target + count as usize);
        rows[to_row].resize(length, Cell::default());
        for offset in 0..count as usize {
            let sent = self.cells[from.rank][from_row][source + offset].value;
            let cell = &mut self.cells[to.rank][to_row][target + offset];
            cell.written_by = Some(now);
            match cell.value.zip(sent).filter(|_| arrival == Arrival::Reduce) {
                Some((held, sent)) => {
                    cell.value = Some(self.values.len() as u32);
                    self.values.push(Value::Sum(held, sent));
                }
                None if cell.value == sent => {}
                None => (cell.replaced_by, cell.value) = (cell.value.map(|_| now), sent),
            }
        }
        let frame = self.caller.bind(py).call0()?;
        let line = Line(
            frame.getattr(intern!(py, "f_code"))?.unbind(),
            frame.getattr(intern!(py, "f_lineno"))?.extract()?,
        );
        self.moves.push((moved, line));
        Ok(true)
    }

    fn check_range(&self, py: Python, first: Place, count: u32) -> PyResult<()> {
        let length =
            self.lengths.get(first.buffer).map_or(MAX_BUFFER_CHUNKS, |&length| length as u64);
        if u64::from(first.index) + u64::from(count) <= length {
            return Ok(());
        }
        let last =
            self.describe(py, Place { index: first.index.saturating_add(count - 1), ..first });
        Err(self.error(py, &format!("{last} is past the end: that buffer has {length} chunks")))
    }

    /// The row of cells, and the place in it.
    fn locate(&self, Place { rank, buffer, index }: Place) -> (usize, usize) {
        if !self.setup.in_place || buffer > OUTPUT {
            return (buffer, index as usize);
        }
        let starts =
            self.standard.as_ref().map_or((0, 0), |collective| collective.in_place_starts(rank));
        (INPUT, [starts.0, starts.1][buffer] * self.setup.chunks as usize + index as usize)
    }

    fn cell(&self, place: Place) -> Cell {
        let (row, at) = self.locate(place);
        self.cells[place.rank].get(row).and_then(|row| row.get(at)).copied().unwrap_or_default()
    }
}
