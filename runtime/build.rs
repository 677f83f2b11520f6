//! Compiles the kernel as host C++, so that `--device host` needs no compiler at run time.

fn main() {
    println!("cargo::rerun-if-changed=kernel");
    cc::Build::new()
        .cpp(true)
        .cpp_link_stdlib(None)
        .std("c++17")
        .opt_level(2)
        .flag("-fno-exceptions")
        .flag("-fno-strict-aliasing")
        .flag("-ffp-contract=off")
        .file("kernel/host.cpp")
        .compile("collsynth_host_kernel");
}
