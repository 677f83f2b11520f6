//! What a rank and the hub say to each other. Each frame is a protobuf message behind its length.

use prost::{Message, Oneof};

/// Far above what a node has to say in a round.
pub const MOST_REQUEST_BYTES: usize = 4 << 20;

#[derive(Message)]
pub struct Request {
    #[prost(oneof = "Wish", tags = "1, 2, 3, 4")]
    pub wish: Option<Wish>,
}

#[derive(Oneof)]
pub enum Wish {
    /// The first. Its answer is empty.
    #[prost(message, tag = "1")]
    SignIn(SignIn),
    /// Answered with the signatures so far.
    #[prost(message, tag = "2")]
    Count(()),
    /// Answered with the messages of all ranks, or with none if the round is cancelled.
    #[prost(message, tag = "3")]
    Post(Post),
    /// Ends the rounds of this call. It has no answer of its own.
    #[prost(uint64, tag = "4")]
    Cancel(u64),
}

#[derive(Message)]
pub struct SignIn {
    #[prost(bytes, tag = "1")]
    pub secret: Vec<u8>,
    #[prost(string, tag = "2")]
    pub room: String,
    /// One rank of each node posts for all. The others only sign, count and leave.
    #[prost(bool, tag = "3")]
    pub speaks: bool,
}

#[derive(Message)]
pub struct Post {
    #[prost(uint64, tag = "1")]
    pub call: u64,
    #[prost(message, repeated, tag = "2")]
    pub said: Vec<Said>,
}

#[derive(Message)]
pub struct Said {
    #[prost(uint32, tag = "1")]
    pub rank: u32,
    #[prost(bytes, tag = "2")]
    pub message: Vec<u8>,
}

#[derive(Message)]
pub struct Answer {
    #[prost(uint32, tag = "1")]
    pub signatures: u32,
    /// Most ranks say the same, so each message is here once.
    #[prost(bytes, repeated, tag = "2")]
    pub messages: Vec<Vec<u8>>,
    /// For each rank, which of them is its own.
    #[prost(uint32, repeated, tag = "3")]
    pub said: Vec<u32>,
}

impl Answer {
    /// By rank. `None` for a round that was cancelled.
    pub fn messages(&self) -> Option<Vec<Vec<u8>>> {
        let all = self.said.iter().map(|&which| self.messages.get(which as usize).cloned());
        all.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
    }
}

pub fn encode(message: &impl Message) -> Vec<u8> {
    message.encode_length_delimited_to_vec()
}

/// Takes the first frame out of what has been read, if it is whole.
pub fn take<T: Message + Default>(read: &mut Vec<u8>) -> Option<Result<T, prost::DecodeError>> {
    let length = prost::decode_length_delimiter(&read[..]).ok()?;
    let end = length.checked_add(prost::length_delimiter_len(length))?;
    let message = T::decode_length_delimited(read.get(..end)?);
    read.drain(..end);
    Some(message)
}
