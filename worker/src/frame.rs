//! What a worker and its child say to each other: protobuf messages, each after its length.

use std::io::{self, Read};

use prost::Message;
use tokio_util::codec::LengthDelimitedCodec;

#[derive(Message)]
pub struct Order {
    /// A `v1::Request`.
    #[prost(bytes, tag = "1")]
    pub request: Vec<u8>,
    /// A plan file to improve on. Without one, the child starts with the quick stage.
    #[prost(bytes, optional, tag = "2")]
    pub incumbent: Option<Vec<u8>>,
    #[prost(uint64, tag = "3")]
    pub budget_ms: u64,
    #[prost(uint64, tag = "4")]
    pub memory_cap: u64,
    /// A `v1::Program` to verify and price, in place of any search.
    #[prost(bytes, optional, tag = "5")]
    pub program: Option<Vec<u8>>,
    /// The quick stage also offers each method's own best, since the best of all may be banned.
    #[prost(bool, tag = "6")]
    pub runners_up: bool,
}

#[derive(Message)]
pub struct Report {
    #[prost(oneof = "Finding", tags = "1, 2, 3, 4")]
    pub finding: Option<Finding>,
}

#[derive(prost::Oneof)]
pub enum Finding {
    /// A plan file.
    #[prost(bytes, tag = "1")]
    Plan(Vec<u8>),
    /// The request, or the submitted program, is at fault.
    #[prost(string, tag = "2")]
    Refused(String),
    #[prost(string, tag = "3")]
    Failed(String),
    /// A bug of the engine's that cost one schedule. The search has gone on.
    #[prost(string, tag = "4")]
    Fault(String),
}

pub fn encode(message: &impl Message) -> Vec<u8> {
    let length = u32::try_from(message.encoded_len()).expect("the verifier limits a plan's size");
    let mut frame = length.to_be_bytes().to_vec();
    message.encode(&mut frame).expect("a vector grows as needed");
    frame
}

pub fn read<M: Message + Default>(reader: &mut impl Read) -> io::Result<M> {
    let mut length = [0; 4];
    reader.read_exact(&mut length)?;
    let mut body = vec![0; u32::from_be_bytes(length) as usize];
    reader.read_exact(&mut body)?;
    Ok(M::decode(body.as_slice())?)
}

/// Splits a stream into the messages that [`encode`] wrote.
pub fn codec() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(u32::MAX as usize).new_codec()
}
