//! `check`, `show` and `export`, as a user runs them.

mod binary;
#[path = "../../tests/needs.rs"]
mod needs;

use std::process::Command;

use collsynth_model::{Collective, Kind, Plan, PlanId, Request};
use collsynth_topology as topology;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::binary::collsynth;

/// An allreduce on two ranks, for both placements.
const PAIR: &str = r#"<algo name="pair" proto="Simple" nchannels="1" nchunksperloop="1" ngpus="2" coll="allreduce" inplace="1" outofplace="1" minBytes="64" maxBytes="4096">
  <gpu id="0" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="1" recv="-1" chan="0">
      <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="1"/>
    </tb>
    <tb id="1" send="-1" recv="1" chan="0">
      <step s="0" type="rrc" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="0" deps="0" hasdep="0"/>
    </tb>
  </gpu>
  <gpu id="1" i_chunks="1" o_chunks="1" s_chunks="0">
    <tb id="0" send="0" recv="0" chan="0">
      <step s="0" type="s" srcbuf="i" srcoff="0" dstbuf="i" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
      <step s="1" type="rrc" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0" cnt="1" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
</algo>
"#;

struct Folder(TempDir);

struct Ran {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Ran {
    fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let status = output.status.code().unwrap();
        Self { status, stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        folder.write("pair.xml", PAIR);
        folder.write("racy.xml", PAIR.replace(r#"depid="0" deps="0""#, r#"depid="-1" deps="-1""#));
        folder
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.0.path().join(name), content).unwrap();
    }

    fn read(&self, name: &str) -> Option<String> {
        std::fs::read_to_string(self.0.path().join(name)).ok()
    }

    /// Writes a plan for a DGX-1 to the file `plan`, and gives its bytes.
    fn plan(&self, kind: Kind, in_place: bool) -> Vec<u8> {
        let collective = Collective::new(kind, 8, 3).unwrap();
        let request = Request::new(topology::named("dgx1").unwrap(), collective, 1 << 24).unwrap();
        let plan = collsynth_synthesize::quick(&Request { in_place, ..request }).unwrap();
        let bytes = collsynth_proto::encode_plan(&plan);
        self.write("plan", &bytes);
        bytes
    }

    #[track_caller]
    fn run(&self, arguments: &str, status: i32) -> Ran {
        let ran = Ran::of(&mut collsynth(&self.0, arguments));
        assert_eq!(ran.status, status, "{arguments}\n{}{}", ran.stdout, ran.stderr);
        ran
    }

    #[track_caller]
    fn json(&self, arguments: &str, status: i32) -> Value {
        serde_json::from_str(&self.run(&format!("{arguments} --json"), status).stdout).unwrap()
    }
}

#[track_caller]
fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "`{part}` is not in:\n{text}");
}

fn variable(name: &str) -> Option<String> {
    Some(needs::path_from(name)?.display().to_string())
}

#[test]
fn check_proves_both_placements_and_names_the_one_that_fails() {
    let folder = Folder::new();
    let ran = folder.run("check pair.xml", 0);
    assert_contains(&ran.stdout, "ok: allreduce, out of place and in place, on 2 ranks");
    assert_eq!(ran.stderr, "");
    let reason = "in place: race: rank 0 block 1 step 0 writes output[0] while rank 0 block 0 \
        step 0 may read input[0], the same memory in place";
    assert_eq!(folder.json("check racy.xml", 1), json!({ "ok": false, "reason": reason }));
    assert_contains(&folder.run("check pair.xml --collective broadcast", 1).stdout, "not ok");
}

#[test]
fn a_custom_collective_is_proved_safe_but_not_right() {
    let folder = Folder::new();
    folder.write("custom.xml", PAIR.replace("allreduce", "custom"));
    assert_eq!(folder.json("check custom.xml", 0)["results_checked"], false);
    assert_eq!(folder.json("check custom.xml --collective allreduce", 0)["results_checked"], true);
    folder.run("export custom.xml --format msccl-xml -o out.xml", 2);
}

#[test]
fn what_cannot_be_read_is_bad_input() {
    let folder = Folder::new();
    let plan = folder.plan(Kind::Allgather, false);
    folder.write("cut.plan", &plan[..plan.len() / 2]);
    folder.write("cut.xml", &PAIR[..PAIR.find("</tb>").unwrap()]);
    folder.write("empty", "");
    folder.write("binary", [0xff, 0xfe, 0]);
    let cases = [
        ("check missing.xml", "cannot read missing.xml"),
        ("check cut.plan", "cut.plan: the plan file is cut off"),
        ("show cut.xml", "cut.xml: line 5: the file is cut off"),
        ("check empty", "not a plan file, MSCCL XML or msccl-tools algorithm JSON"),
        ("check binary", "not a plan file, MSCCL XML or"),
        ("check plan --collective allreduce", "--collective does not fit"),
        ("check pair.xml --root 2", "root 2 is out of range"),
        ("show pair.xml --rank 2", "--rank 2 is out of range"),
        ("show pair.xml -t ring:2", "give a size with -s"),
        ("show pair.xml --html page.html", "give a topology with -t"),
        ("show plan --nodes 2", "--topology"),
        ("show pair.xml -t dgx1 -s 1M", "2 ranks but the topology has 8 GPUs"),
        ("export pair.xml --format msccl-json -o out", "only a plan"),
        ("export pair.xml --format msccl-xml --runtime agent -o out", "no dialect"),
        ("export pair.xml --format msccl-xml --sizes 2M..1M -o out", "empty"),
    ];
    for (arguments, message) in cases {
        assert_contains(&folder.run(arguments, 2).stderr, message);
    }
    assert_eq!(folder.read("out"), None);
}

#[test]
fn a_program_too_large_to_verify_is_not_called_wrong() {
    let folder = Folder::new();
    folder.write("huge.xml", PAIR.replace(r#"s_chunks="0""#, r#"s_chunks="4000000000""#));
    assert_contains(&folder.run("check huge.xml", 3).stderr, "too large to verify");
}

#[test]
fn show_lists_a_program_even_if_it_is_wrong() {
    let folder = Folder::new();
    let listing = "
rank 0
  block 0: to rank 1, channel 0
    0  send input[0]
  block 1: from rank 1, channel 0
    0  output[0] = receive + input[0]    after block 0 step 0
";
    assert!(folder.run("show pair.xml --rank 0", 0).stdout.ends_with(listing));
    let wrong = folder.run("show racy.xml", 1).stdout;
    assert_contains(&wrong, "  block 0: from rank 0, to rank 0, channel 0\n");
    assert_contains(&wrong, "not ok: in place: race");
}

#[test]
fn show_prices_xml_on_a_topology() {
    let folder = Folder::new();
    let price = |flags| folder.json(&format!("show pair.xml -t full:2 {flags}"), 0);
    let us = |result: Value| result["predicted_us"].as_f64().unwrap();
    let priced = price("-s 100M");
    assert_eq!((&priced["size"], &priced["id"]), (&json!(100 << 20), &Value::Null));
    assert!(priced["bound_us"].as_f64().unwrap() <= us(priced.clone()));
    assert!(us(price("-s 100M --link-bandwidth 1GB/s")) > 5.0 * us(priced));

    folder.write("named.xml", PAIR.replace("pair", "a<script>b"));
    folder.run("show named.xml -t full:2 -s 1M --html page.html", 0);
    let page = folder.read("page.html").unwrap();
    assert!(page.contains("<svg") && !page.contains("a<script>b"));
}

#[test]
fn show_gives_a_plans_own_figures() {
    let folder = Folder::new();
    let bytes = folder.plan(Kind::Reduce, false);
    let plan = collsynth_proto::decode_plan(&bytes).unwrap();
    let shown = folder.json("show plan", 0);
    assert_eq!(shown["id"], PlanId::of(&bytes).to_string());
    assert_eq!((&shown["ranks"], &shown["root"]), (&json!(8), &json!(3)));
    assert!((shown["predicted_us"].as_f64().unwrap() - plan.predicted_us).abs() < 1e-9);
    assert!(
        folder.json("show plan -s 1G", 0)["predicted_us"].as_f64().unwrap() > plan.predicted_us
    );

    let table = folder.run("show plan --full", 0).stdout;
    assert_contains(&table, &format!("limited by {}", plan.limited_by));
    assert_eq!(table.contains("use NCCL"), plan.use_nccl());
    assert_eq!(table.matches("\n  block ").count(), plan.program.blocks().count());
}

#[test]
fn export_writes_a_dialect_or_refuses() {
    let folder = Folder::new();
    let exported =
        folder.run("export pair.xml --format msccl-xml --runtime rccl --in-place -o -", 0);
    assert_contains(
        &exported.stdout,
        r#"inplace="1" outofplace="0" minBytes="64" maxBytes="4096""#,
    );
    let ranged = folder.json("export pair.xml --format msccl-xml --sizes 1K..1M -o out.xml", 0);
    assert_eq!((&ranged["min_size"], &ranged["max_size"]), (&json!(1024), &json!(1 << 20)));

    folder.write("far.xml", PAIR.replace(r#"chan="0""#, r#"chan="40""#));
    let refused = folder.run("export far.xml --format msccl-xml --runtime azure -o no.xml", 1);
    assert_contains(&refused.stderr, "azure cannot load it: rank 0 needs 41 channels");
    folder.run("export racy.xml --format msccl-xml --in-place -o no.xml", 1);
    assert_eq!(folder.read("no.xml"), None);
    let warned = folder.run("export far.xml --format msccl-xml -o yes.xml", 0);
    assert_contains(&warned.stderr, "warning: msccl and azure cannot load it");
    folder.run("check yes.xml", 0);
}

#[test]
fn every_collective_is_still_right_in_both_formats() {
    let referee = variable("COLLSYNTH_REFEREE");
    let folder = Folder::new();
    for (kind, in_place) in itertools::iproduct!(Kind::STANDARD, [false, true]) {
        folder.plan(kind, in_place);
        folder.run("export plan --format msccl-xml --same-root -o out.xml", 0);
        folder.run("export plan --format msccl-json -o out.json", 0);
        let plan = folder.json("check plan", 0);
        let xml = folder.json("check out.xml", 0);
        let algorithm =
            folder.json(&format!("check out.json{}", if in_place { " --in-place" } else { "" }), 0);
        for field in ["collective", "root", "in_place", "keeps_input", "same_sum_order"] {
            assert_eq!(
                (&xml[field], &algorithm[field]),
                (&plan[field], &plan[field]),
                "{kind} {field}"
            );
        }
        if let Some(referee) = &referee {
            let arguments = format!("-B {referee} out.xml --root 3 --fabric dgx1 --runs 1");
            let judged =
                Ran::of(Command::new("python3").args(arguments.split(' ')).current_dir(&folder.0));
            assert_eq!(judged.status, 0, "{kind}: {}{}", judged.stdout, judged.stderr);
        }
    }
}

#[test]
fn the_flaws_of_published_programs_are_named() {
    let Some(corpus) = variable("COLLSYNTH_CORPUS") else { return };
    let folder = Folder::new();
    let check = |name: &str, status| {
        folder.write("it.xml", std::fs::read(format!("{corpus}/msccl-xml/{name}.xml")).unwrap());
        folder.run("check it.xml", status)
    };
    assert_contains(&check("alltonext_forward_2_1", 1).stdout, "the same memory in place");
    assert_contains(&check("ncclize_DGX1_Allreduce_composed", 1).stdout, "twice");
    assert_contains(&check("rrc_src_miscompile", 1).stdout, "the sender's address");
    assert_contains(
        &check("allgather_recursive_doubling_8_1", 0).stderr,
        "can deadlock when steps are split",
    );
    assert_contains(&check("ncclize_DGX1_ReduceScatter_1_2_2", 0).stderr, "overwrites its input");
    assert_contains(&check("allreduce_1step_4_1", 0).stderr, "add in different orders");
}

#[test]
fn control_characters_from_files_and_arguments_are_spelled_out() {
    const HOSTILE: &str = "x\u{1b}[2J\u{9b}\u{202e}\u{7}y";
    let folder = Folder::new();
    folder.write("coll.xml", PAIR.replace("allreduce", HOSTILE));
    folder.write("name.xml", PAIR.replace("pair", HOSTILE));
    folder.write("wiring.json", json!({ "gpus": 2, HOSTILE: 1 }).to_string());
    for arguments in [
        "check coll.xml",
        "show name.xml",
        "topology -t wiring.json",
        &format!("check {HOSTILE}"),
        &format!("plan {HOSTILE}"),
    ] {
        let ran = Ran::of(&mut collsynth(&folder.0, arguments));
        let said = ran.stdout + &ran.stderr;
        assert_contains(&said, r"\u202e");
        assert!(!said.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\u{7}']), "{said:?}");
    }
}

#[test]
fn json_keeps_control_characters_as_data() {
    let folder = Folder::new();
    let plan = collsynth_proto::decode_plan(&folder.plan(Kind::Reduce, false)).unwrap();
    let plan = Plan { limited_by: "\u{9b}\u{202e}".into(), ..plan };
    folder.write("plan", collsynth_proto::encode_plan(&collsynth_verify::verify(plan).unwrap()));
    let printed = folder.run("show plan --json", 0).stdout;
    assert!(printed.is_ascii(), "{printed:?}");
    assert_eq!(serde_json::from_str::<Value>(&printed).unwrap()["limited_by"], "\u{9b}\u{202e}");
}
