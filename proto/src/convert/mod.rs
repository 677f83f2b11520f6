//! Messages to and from the model. Whatever comes in goes through the model's own checks.

mod legs;
mod program;
mod request;
mod schedule;
mod sketch;

use std::fmt::Display;

use collsynth_model as model;

use crate::v1;

/// A message that describes nothing valid.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub(crate) String);

impl Invalid {
    fn because(error: impl Display) -> Self {
        Self(error.to_string())
    }
}

pub(crate) fn required<T>(value: Option<T>, name: &str) -> Result<T, Invalid> {
    value.ok_or_else(|| Invalid(format!("the {name} is missing")))
}

fn check_columns(table: &str, rows: usize, lengths: &[usize]) -> Result<(), Invalid> {
    match lengths.iter().find(|&&length| length != rows) {
        Some(length) => {
            Err(Invalid(format!("a column of {table} has {length} entries, not {rows}")))
        }
        None => Ok(()),
    }
}

fn narrow(indices: &[usize]) -> Vec<u32> {
    indices.iter().map(|&index| index as u32).collect()
}

fn widen(indices: &[u32]) -> Vec<usize> {
    indices.iter().map(|&index| index as usize).collect()
}

/// An enum of the model, and its number on the wire.
pub trait WireEnum: Sized {
    fn to_wire(self) -> i32;
    fn from_wire(number: i32) -> Result<Self, Invalid>;
}

macro_rules! wire_enum {
    ($name:ident, $what:literal, unspecified: $default:expr, [$($variant:ident $(| $alias:ident)?),+] $(, written_as_unspecified: $unnamed:ident)?) => {
        impl WireEnum for model::$name {
            fn to_wire(self) -> i32 {
                match self {
                    $(Self::$unnamed => v1::$name::Unspecified as i32,)?
                    $(Self::$variant => v1::$name::$variant as i32,)+
                }
            }

            fn from_wire(number: i32) -> Result<Self, Invalid> {
                match v1::$name::try_from(number) {
                    $(Ok(v1::$name::$variant $(| v1::$name::$alias)?) => Ok(Self::$variant),)+
                    Ok(v1::$name::Unspecified) => required($default, $what),
                    Err(_) => Err(Invalid(format!(
                        "{} {number} is unknown to this version of collsynth", $what
                    ))),
                }
            }
        }
    };
}

wire_enum!(Arrival, "arrival", unspecified: None, [Copy, Reduce]);
wire_enum!(Buffer, "buffer", unspecified: None, [Input, Output, Scratch]);
// The default is left out of messages, so that plans from before this field keep their ids.
wire_enum!(Fabric, "fabric", unspecified: Some(Self::Infiniband), [Roce, Efa, Slingshot, Tcp],
    written_as_unspecified: Infiniband);
wire_enum!(Generation, "generation", unspecified: Some(Self::Ampere), [
    Pascal, Volta, Ampere, Ada, Hopper, Blackwell
]);
wire_enum!(Kind, "collective kind", unspecified: None, [
    Allgather, ReduceScatter, Allreduce, Alltoall, Broadcast, Reduce, Gather, Scatter, Scan, Custom
]);
wire_enum!(LinkKind, "link kind", unspecified: None, [Nvlink, Pcie, Socket, Network]);
wire_enum!(Op, "operation", unspecified: None, [
    Send, Receive, ReceiveCopySend, ReceiveReduceSend, ReceiveReduceCopy, ReceiveReduceCopySend,
    Copy, Reduce, Wait
]);
wire_enum!(Protocol, "protocol", unspecified: None, [Simple, Ll, Ll128]);
wire_enum!(Runtime, "runtime", unspecified: Some(Self::Agent), [Agent | Torch, Msccl, Azure, Rccl]);
wire_enum!(SwitchKind, "switch kind", unspecified: None, [Nvswitch, Pcie, Cpu, Nic, Network]);
