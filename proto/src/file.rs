//! The plan file: one `PlanFile` message, which starts with a magic and ends with a checksum.

use collsynth_model::{Layout, Plan, Program, Request, Score, Standing};
use collsynth_verify::Verified;
use prost::Message;
use sha2::{Digest, Sha256};

use crate::convert::required;
use crate::{Invalid, v1};

const MAGIC: &str = "collsynth plan";
const FORMAT_VERSION: u32 = 2;
/// Enough for a plain program.
const PLAIN_FORMAT_VERSION: u32 = 1;
/// Field 1, which holds the magic, and the tag of field 2, which holds the version.
const START: &[u8] = b"\x0a\x0ecollsynth plan\x10";
const CHECKSUM_FIELD_BYTES: usize = 35;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PlanFileError {
    #[error("this is not a plan file")]
    NotAPlan,
    #[error(
        "the plan file has format version {0}, and this collsynth reads version {FORMAT_VERSION}: \
         use a newer collsynth"
    )]
    Newer(u64),
    #[error("the plan file is cut off or damaged: its checksum is missing or does not match")]
    Damaged,
    #[error("the plan file is not valid: {0}")]
    Invalid(Invalid),
}

/// Whether these bytes start as a plan file does, even one that is cut off.
pub fn is_plan_file(bytes: &[u8]) -> bool {
    // The first byte alone is a line feed, which could start any text.
    bytes.starts_with(START) || (bytes.len() > 1 && START.starts_with(bytes))
}

/// Equal plans give equal bytes.
pub fn encode_plan(plan: &Verified<Plan>) -> Vec<u8> {
    v1::PlanFile::from(&**plan).into_bytes()
}

/// The result is consistent, but its program is not verified.
pub fn decode_plan(bytes: &[u8]) -> Result<Plan, PlanFileError> {
    decode::<v1::PlanFile>(bytes)?.try_into().map_err(PlanFileError::Invalid)
}

/// A plan's program alone. For a large cluster, its topology and schedule take far more memory.
pub fn decode_program(bytes: &[u8]) -> Result<Program, PlanFileError> {
    #[derive(Message)]
    struct ProgramOfPlan {
        #[prost(message, optional, tag = "4")]
        program: Option<v1::Program>,
    }
    let program = required(decode::<ProgramOfPlan>(bytes)?.program, "program");
    program.and_then(Program::try_from).map_err(PlanFileError::Invalid)
}

fn decode<T: Message + Default>(bytes: &[u8]) -> Result<T, PlanFileError> {
    if !is_plan_file(bytes) {
        return Err(PlanFileError::NotAPlan);
    }
    let mut after_start = bytes.get(START.len()..).unwrap_or_default();
    let version =
        prost::encoding::decode_varint(&mut after_start).map_err(|_| PlanFileError::Damaged)?;
    if version > FORMAT_VERSION.into() {
        return Err(PlanFileError::Newer(version));
    }
    let (body, checksum) = bytes.split_at(bytes.len().saturating_sub(CHECKSUM_FIELD_BYTES));
    if checksum != checksum_field(body) {
        return Err(PlanFileError::Damaged);
    }
    T::decode(body).map_err(|error| PlanFileError::Invalid(Invalid(error.to_string())))
}

fn checksum_field(body: &[u8]) -> Vec<u8> {
    v1::PlanFile { checksum: Sha256::digest(body).to_vec(), ..Default::default() }.encode_to_vec()
}

impl v1::PlanFile {
    /// This message as a file, with a fresh checksum.
    #[doc(hidden)]
    pub fn into_bytes(mut self) -> Vec<u8> {
        self.checksum.clear();
        let mut bytes = self.encode_to_vec();
        bytes.extend(checksum_field(&bytes));
        bytes
    }
}

impl From<&Plan> for v1::PlanFile {
    fn from(plan: &Plan) -> Self {
        let Layout { phases: stages, paired, lanes, copy_blocks, max_count, bursts, one_shot } =
            plan.layout;
        let layout = v1::Layout { stages, paired, lanes, copy_blocks, max_count, bursts, one_shot };
        let is_plain = plan.program.is_plain();
        Self {
            layout: plan.schedule.is_some().then_some(layout),
            magic: MAGIC.into(),
            format_version: if is_plain { PLAIN_FORMAT_VERSION } else { FORMAT_VERSION },
            request: Some((&plan.request).into()),
            program: Some((&plan.program).into()),
            schedule: plan.schedule.as_ref().map(Into::into),
            method: plan.method.clone(),
            predicted_us: plan.predicted_us,
            score: plan.score.0,
            bound_us: plan.bound_us,
            limited_by: plan.limited_by.clone(),
            nccl_us: plan.nccl_us,
            checksum: Vec::new(),
        }
    }
}

impl TryFrom<v1::PlanFile> for Plan {
    type Error = Invalid;

    fn try_from(message: v1::PlanFile) -> Result<Self, Invalid> {
        let request = Request::try_from(required(message.request, "request")?)?;
        let program = Program::try_from(required(message.program, "program")?)?;
        let ranks = request.collective.ranks();
        let schedule = message.schedule.map(|schedule| schedule.over(ranks)).transpose()?;
        if program.collective != request.collective || program.in_place != request.in_place {
            return Err(Invalid("its program is not for the collective of its request".into()));
        }
        if schedule.as_ref().is_some_and(|schedule| schedule.collective != request.collective) {
            return Err(Invalid("its schedule is not for the collective of its request".into()));
        }
        let layout = message.layout.map_or(Ok(Layout::default()), Layout::try_from)?;
        let v1::PlanFile { method, predicted_us, bound_us, limited_by, nccl_us, .. } = message;
        let mut times = [predicted_us, bound_us].into_iter().chain(nccl_us);
        if let Some(time) = times.find(|time| !(0.0..f64::INFINITY).contains(time)) {
            return Err(Invalid(format!("it states a time of {time} us")));
        }
        let score = match message.score {
            0 => Score::new(Standing::Regular, predicted_us),
            stated => Score(stated).min(Score::WORST),
        };
        Ok(Self {
            request,
            program,
            schedule,
            layout,
            method,
            predicted_us,
            score,
            bound_us,
            limited_by,
            nccl_us,
        })
    }
}

impl TryFrom<v1::Layout> for Layout {
    type Error = Invalid;

    fn try_from(message: v1::Layout) -> Result<Self, Invalid> {
        let v1::Layout { stages, paired, lanes, copy_blocks, max_count, bursts, one_shot } =
            message;
        // With no blocks for copies, the other blocks make them.
        let counts = [stages, lanes, copy_blocks.max(1), max_count];
        if counts.iter().any(|count| !(1..=1024).contains(count)) {
            return Err(Invalid("a figure of its layout is not from 1 to 1024".into()));
        }
        Ok(Self { phases: stages, paired, lanes, copy_blocks, max_count, bursts, one_shot })
    }
}
