use std::error::Error;
use std::path::PathBuf;

const FILES: [&str; 9] =
    ["request", "plan", "entry", "run", "news", "planner", "cache", "dispatch", "local"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=collsynth");
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_imports(true).include_source_info(true);
    compiler.open_files(FILES.map(|name| format!("collsynth/v1/{name}.proto")))?;
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out_dir.join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    let has_grpc = cfg!(feature = "grpc");
    tonic_prost_build::configure()
        .build_client(has_grpc)
        .build_server(has_grpc)
        .bytes(".collsynth.v1.FetchPlanResponse.data")
        .boxed(".collsynth.v1.LocalQuestion.about.offer")
        .enum_attribute(".", "#[non_exhaustive]")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
