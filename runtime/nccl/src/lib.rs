//! The library that answers to NCCL's names inside a job.
