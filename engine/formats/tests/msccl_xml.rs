//! MSCCL XML, read and written as the runtimes' loaders understand it.

#[path = "../../../tests/needs.rs"]
mod needs;

use std::fmt::Write;

use collsynth_formats::msccl_xml::{
    ExportError, ExportOptions, Exported, ImportError, ImportOptions, Imported, check_loads,
    export, import,
};
use collsynth_model::{Block, Buffer, Kind, Op, Program, Runtime, Slot, Step, StepRef};
use collsynth_verify::verify;

/// Writes a file from one line for each block: `RANK SEND RECV: STEP; STEP`. A step is
/// `TYPE SOURCE DESTINATION COUNT`, then perhaps `BLOCK.STEP` to wait for, and `!` to signal.
fn xml(coll: &str, ranks: usize, chunks: usize, blocks: &str) -> String {
    let mut text = format!(
        "<algo name=\"test\" proto=\"Simple\" nchannels=\"1\" nchunksperloop=\"{chunks}\" \
         ngpus=\"{ranks}\" coll=\"{coll}\" inplace=\"0\" outofplace=\"1\" minBytes=\"0\" maxBytes=\"9\">\n"
    );
    let length = |sharded| if coll == sharded { chunks / ranks } else { chunks };
    let (input, output) = (length("allgather"), length("reducescatter"));
    for rank in 0..ranks {
        writeln!(text, r#"<gpu id="{rank}" i_chunks="{input}" o_chunks="{output}" s_chunks="40">"#)
            .unwrap();
        let own = blocks.lines().filter_map(|line| line.trim().strip_prefix(&format!("{rank} ")));
        for (id, line) in own.enumerate() {
            let (peers, steps) = line.split_once(':').unwrap();
            let (send, recv) = peers.split_once(' ').unwrap();
            writeln!(text, r#"<tb id="{id}" send="{send}" recv="{recv}" chan="0">"#).unwrap();
            text.extend(steps.split(';').enumerate().map(|(index, step)| step_xml(index, step)));
            text += "</tb>\n";
        }
        text += "</gpu>\n";
    }
    text + "</algo>\n"
}

fn step_xml(index: usize, step: &str) -> String {
    let words: Vec<_> = step.split_whitespace().collect();
    let [kind, source, destination, count, rest @ ..] = &words[..] else { panic!("{step}") };
    let ((srcbuf, srcoff), (dstbuf, dstoff)) = (source.split_at(1), destination.split_at(1));
    let (depid, deps) = rest.iter().find_map(|word| word.split_once('.')).unwrap_or(("-1", "-1"));
    let hasdep = u8::from(rest.contains(&"!"));
    format!(
        "<step s=\"{index}\" type=\"{kind}\" srcbuf=\"{srcbuf}\" srcoff=\"{srcoff}\" dstbuf=\"{dstbuf}\" \
         dstoff=\"{dstoff}\" cnt=\"{count}\" depid=\"{depid}\" deps=\"{deps}\" hasdep=\"{hasdep}\"/>\n"
    )
}

/// An allreduce in which rank 1 adds. The unused fields hold addresses that do not exist.
fn allreduce() -> String {
    let blocks = "
        0 1 1: s i0 s99 1; r s-1 o0 1
        1 -1 0: rrc i0 o0 1 !
        1 0 -1: s o0 i7 1 0.0";
    xml("allreduce", 2, 1, blocks)
}

fn exchange(chunks: usize) -> String {
    let blocks = format!(
        "0 1 1: s i0 i0 {chunks}; r o0 o{chunks} {chunks}; cpy i0 o0 {chunks}
         1 0 0: s i0 i0 {chunks}; r o0 o0 {chunks}; cpy i0 o{chunks} {chunks}"
    );
    xml("allgather", 2, 2 * chunks, &blocks)
}

fn read(text: &str) -> Result<Imported, ImportError> {
    import(text, &ImportOptions::default())
}

fn program(text: &str) -> Program {
    read(text).unwrap().programs.remove(0)
}

fn error(text: &str) -> String {
    read(text).map(|_| ()).unwrap_err().to_string()
}

fn write(program: &Program, runtime: Option<Runtime>) -> Result<Exported, ExportError> {
    export(&verify(program).unwrap(), &ExportOptions { runtime, ..ExportOptions::default() })
}

/// Exports a program, and gives what the runtimes would run, which must be as right.
fn round_trip(original: &Program) -> Program {
    let exported = write(original, None).unwrap();
    let mut imported = read(&exported.xml).unwrap();
    assert_eq!(imported.obstacles, exported.obstacles);
    let again = verify(imported.programs.remove(0)).unwrap();
    assert_eq!(again.properties(), verify(original).unwrap().properties());
    again.into_inner()
}

#[test]
fn the_written_form_is_what_the_tokenizers_take() {
    let program = program(&xml("broadcast", 1, 2, "0 -1 -1: cpy i0 o0 2"));
    let options =
        ExportOptions { runtime: Some(Runtime::Azure), sizes: 8..=64, label: "a\"<b> é".into() };
    let expected = r#"<algo name="broadcast(n=1,root=0)-a--b---" proto="Simple" ngpus="1" coll="broadcast" nchannels="1" nchunksperloop="2" inplace="0" outofplace="1" minBytes="8" maxBytes="64">
  <gpu id="0" i_chunks="2" o_chunks="2" s_chunks="40">
    <tb id="0" send="-1" recv="-1" chan="0">
      <step s="0" type="cpy" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0" cnt="2" depid="-1" deps="-1" hasdep="0"/>
    </tb>
  </gpu>
</algo>
"#;
    let verified = verify(program).unwrap();
    assert_eq!(export(&verified, &options).unwrap().xml, expected);
    let options = ExportOptions { runtime: Some(Runtime::Msccl), ..options };
    assert!(export(&verified, &options).unwrap().xml.contains(r#"maxBytes="65""#));
}

#[test]
fn a_program_comes_back_as_it_went() {
    let original = program(&allreduce());
    assert_eq!(original.ranks[1].blocks[1].steps[0].after, Some(StepRef { block: 0, step: 0 }));
    assert_eq!(round_trip(&original), original);
}

#[test]
fn each_dialect_has_its_own_collectives() {
    let scatter = program(&xml("reducescatter", 1, 1, "0 -1 -1: cpy i0 o0 1"));
    let written = |runtime| write(&scatter, Some(runtime)).unwrap().xml;
    assert!(written(Runtime::Msccl).contains(r#"coll="reduce_scatter""#));
    assert!(written(Runtime::Rccl).contains(r#"coll="reducescatter""#));
    assert_eq!(write(&scatter, None).unwrap().obstacles[0].runtimes, [Runtime::Msccl]);
    let refusal = write(&scatter, Some(Runtime::Agent)).unwrap_err();
    assert_eq!(refusal, ExportError::NoDialect(Runtime::Agent));

    let scan = program(&xml("scan", 1, 1, "0 -1 -1: cpy i0 o0 1"));
    assert_eq!(write(&scan, None).unwrap().obstacles[0].runtimes, [Runtime::Azure, Runtime::Rccl]);
    assert_eq!(round_trip(&scan).collective.kind(), Kind::Scan);
}

#[test]
fn each_limit_of_a_loader_is_an_obstacle() {
    let obstacles = |change: &dyn Fn(&mut Program)| {
        let mut program = program(&allreduce());
        change(&mut program);
        Vec::from_iter(write(&program, None).unwrap().obstacles.iter().map(ToString::to_string))
    };
    let copy = program(&exchange(1)).ranks[0].blocks[0].steps[2];
    let to_scratch = |index| Step { destination: Slot { buffer: Buffer::Scratch, index }, ..copy };
    let add_blocks = |program: &mut Program, blocks: u32, steps| {
        program.ranks[0].scratch_chunks = blocks;
        let block = |index| Block { steps: vec![to_scratch(index); steps], ..Default::default() };
        program.ranks[0].blocks.extend((0..blocks).map(block));
    };
    assert_eq!(obstacles(&|p| add_blocks(p, 63, 63)), [""; 0]);
    assert_eq!(
        obstacles(&|p| add_blocks(p, 1, 65)),
        ["azure and rccl cannot load it: rank 0 block 1 has 65 steps, and the limit is 64"]
    );
    let many_blocks = "rccl cannot load it: rank 0 has 65 blocks, and the limit is 64";
    assert_eq!(obstacles(&|p| add_blocks(p, 64, 1)), [many_blocks]);
    let many_elements = "msccl, azure and rccl cannot load it: rank 0 needs 4101 XML elements, and the limit is 4095";
    assert_eq!(obstacles(&|p| add_blocks(p, 63, 64)), [many_elements]);
    let late_dependency = obstacles(&|p| {
        add_blocks(p, 128, 1);
        p.ranks[0].blocks[0].steps[0].after = Some(StepRef { block: 128, step: 0 });
    });
    assert!(late_dependency[0].ends_with("waits for block 128, and the limit is 127"));
    let far_offset = obstacles(&|p| {
        p.ranks[0].scratch_chunks = 40_000;
        p.ranks[0].blocks[0].steps.push(to_scratch(32_768));
    });
    assert!(far_offset[0].ends_with("has an offset of 32768, and the limit is 32767"));
    let high_channel = obstacles(&|p| {
        p.ranks.iter_mut().flat_map(|rank| &mut rank.blocks).for_each(|block| block.channel = 32)
    });
    let refusal = "msccl and azure cannot load it: rank 0 needs 33 channels, and the limit is 32";
    assert_eq!(high_channel, [refusal]);
}

#[test]
fn a_channel_holds_32_peers() {
    let loads = |ranks: usize| {
        let pair = |peer| format!("0 {peer} -1: s i0 i0 1\n{peer} -1 0: r o0 o0 1\n");
        let blocks: String = (1..ranks).map(pair).collect();
        let star = program(&xml("broadcast", ranks, 1, &(blocks + "0 -1 -1: cpy i0 o0 1")));
        check_loads(&verify(star).unwrap(), Runtime::Azure, 1024).is_ok()
    };
    assert!(loads(33) && !loads(34));
}

#[test]
fn the_range_ends_where_a_split_step_could_deadlock() {
    let verified = verify(program(&exchange(4))).unwrap();
    // A message holds 512 KiB, so each of the 8 chunks may have 128 KiB.
    let exported = export(&verified, &ExportOptions::default()).unwrap();
    assert_eq!(exported.sizes, 0..=1 << 20);
    assert!(
        exported.xml.contains(r#"maxBytes="1048576""#) && exported.warnings[0].contains("1 MiB")
    );
    assert_eq!(check_loads(&verified, Runtime::Rccl, 1 << 20), Ok(()));
    let too_large = check_loads(&verified, Runtime::Rccl, 2 << 20);
    assert_eq!(too_large, Err(ExportError::NoSafeSize(1 << 20)));
    assert_eq!(write(&program(&exchange(2)), None).unwrap().sizes, 0..=1 << 40);
}

#[test]
fn a_long_step_is_cut_only_where_that_is_safe() {
    let one_way = "0 1 -1: s i0 i0 150 \n 0 -1 -1: cpy i0 o0 150 \n 1 -1 0: r o0 o0 150";
    let cut = round_trip(&program(&xml("broadcast", 2, 150, one_way)));
    let counts = Vec::from_iter(cut.ranks[1].blocks[0].steps.iter().map(|step| step.count));
    assert_eq!(counts, [71, 71, 8]);
    let refusal = write(&program(&exchange(150)), Some(Runtime::Msccl)).unwrap_err().to_string();
    assert!(refusal.ends_with("rank 0 block 0 step 0 moves 150 chunks, and the limit is 71"));
}

#[test]
fn waits_are_rewritten_for_loaders_that_fold_them() {
    let chain = "
        0 -1 -1: cpy i0 s0 1 !; cpy i1 s1 1 !
        0 -1 -1: cpy s0 s2 1 0.0 !; cpy s1 s3 1 0.1 !
        0 -1 -1: cpy i2 s4 1 !
        0 -1 -1: nop i-1 o-1 0 2.0; cpy s2 o0 3 1.1";
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut program = program(&xml("allreduce", 1, 3, chain));
        // Moves a dependency, or none, into a wait of its own block or of a new one.
        for _ in 0..rng.u32(1..6) {
            let blocks = &mut program.ranks[0].blocks;
            let block = rng.usize(..blocks.len());
            let at = rng.usize(..blocks[block].steps.len());
            let step = blocks[block].steps[at];
            let wait = Step { op: Op::Wait, count: 0, ..step };
            if rng.bool() {
                blocks[block].steps[at].after =
                    Some(StepRef { block: blocks.len() as u32, step: 1 });
                let steps = vec![wait, Step { after: None, ..wait }];
                blocks.push(Block { steps, ..Default::default() });
            } else {
                blocks[block].steps.splice(at..=at, [wait, Step { after: None, ..step }]);
                let awaited =
                    blocks.iter_mut().flat_map(|b| &mut b.steps).flat_map(|s| &mut s.after);
                let moved = awaited.filter(|a| a.block as usize == block && a.step as usize >= at);
                moved.for_each(|after| after.step += 1);
            }
        }
        assert_eq!(write(&program, None).unwrap().obstacles, [], "seed {seed}");
        assert_eq!(round_trip(&program).steps(), 7, "seed {seed}");
    }
}

/// A reduce in which the root stages each peer's two chunks, and then does `adds`.
fn staged_reduce(peers: usize, adds: &str) -> String {
    let pair = |peer| format!("0 -1 {peer}: r s0 s{} 2 !\n{peer} 0 -1: s i0 i0 2\n", 2 * peer - 2);
    let waits: String = (1..peers).map(|block| format!("nop i0 o0 0 {block}.0;")).collect();
    let blocks: String = (1..=peers).map(pair).collect();
    xml("reduce", peers + 1, 2, &format!("{blocks}0 -1 -1: {waits} cpy i0 o0 2 0.0; {adds}"))
}

#[test]
fn reductions_that_the_loaders_would_merge_wrongly() {
    let uneven = |flag| staged_reduce(2, &format!("re s0 o0 2 {flag}; re s2 o0 1; re s3 o1 1"));
    let cause = "block 2 step 3 with the `re` before it, although their counts differ";
    assert!(error(&uneven("")).contains(cause));
    round_trip(&program(&uneven("!")));

    let skipped = staged_reduce(2, "re s0 o0 2; nop i0 o0 0 1.0; re s2 o0 2");
    assert!(error(&skipped).contains("skip the nop"));

    let adds = |flag| {
        Vec::from_iter((0..20).map(|peer| format!("re s{} o0 2 {flag}", 2 * peer))).join(";")
    };
    let long = program(&staged_reduce(20, &adds("!")));
    let written = write(&long, None).unwrap().xml;
    let signals = |line: &&str| line.contains(r#""re""#) && line.contains(r#"hasdep="1""#);
    assert_eq!(written.lines().filter(signals).count(), 1);
    // The loaders cut only a block's first long run.
    assert!(read(&staged_reduce(20, &adds(""))).is_ok());
    assert!(
        error(&staged_reduce(20, &format!("{0}; {0}", adds("")))).contains("room for 16 sources")
    );
}

#[test]
fn a_waiter_goes_on_when_the_flag_reaches_its_goal() {
    let waiting_for =
        |steps| xml("allreduce", 1, 1, &format!("0 -1 -1: {steps} \n 0 -1 -1: cpy s0 o0 1 0.1"));
    let deadlock = "deadlock: rank 0 block 1 step 0 waits for block 0 step 1, ";
    let cases = [
        (
            "cpy i0 s1 1 !; cpy i0 s0 1",
            r#"which has hasdep="0" and so never signals that it is done"#,
        ),
        ("cpy i0 s0 1; nop i0 o0 0 !", "but a nop never signals that it is done"),
        (
            "nop i0 o0 0; cpy i0 s0 1 !",
            "but a nop with no dependency before it makes it signal a lower number",
        ),
    ];
    for (steps, cause) in cases {
        let refusal = read(&waiting_for(steps)).unwrap_err();
        assert_eq!(refusal, ImportError::Wrong(format!("{deadlock}{cause}")));
    }
    let later = program(&waiting_for("cpy i0 s1 1; cpy i0 s0 1; cpy i0 s2 1 !"));
    assert_eq!(later.ranks[0].blocks[1].steps[0].after, Some(StepRef { block: 0, step: 2 }));
}

#[test]
fn a_file_for_both_placements_gives_two_programs() {
    let both = read(&allreduce().replace(r#"inplace="0""#, r#"inplace="1""#)).unwrap();
    assert_eq!(Vec::from_iter(both.programs.iter().map(|program| program.in_place)), [false, true]);
}

#[test]
fn the_collective_and_its_root_come_from_the_flags_then_the_name_then_the_wiring() {
    let text = xml("custom", 2, 1, "1 0 -1: s i0 i0 1; cpy i0 o0 1 \n 0 -1 1: r o0 o0 1");
    let identify = |text: &str, collective, root| {
        let imported = import(text, &ImportOptions { collective, root }).unwrap();
        let collective = &imported.programs[0].collective;
        (collective.kind(), collective.root(), imported.has_definition)
    };
    assert_eq!(identify(&text, None, None), (Kind::Custom, 0, false));
    assert_eq!(identify(&text, Some(Kind::Broadcast), None), (Kind::Broadcast, 1, true));
    let named = text.replace("test", "Reduce(n=2,root=1)-Line");
    assert_eq!(identify(&named, None, None), (Kind::Reduce, 1, true));
    assert_eq!(identify(&named, Some(Kind::Broadcast), Some(0)), (Kind::Broadcast, 0, true));
}

#[test]
fn xml_that_the_tokenizers_refuse_is_read_with_a_warning() {
    let clean = allreduce();
    let variants = [
        (format!("\u{feff}{clean}"), "line 1 has a byte order mark"),
        (format!("<?xml version=\"1.0\"?>\n{clean}"), "line 1 has a declaration"),
        (format!("$ python allreduce.py\n{clean}"), "line 1 has loose text"),
        (clean.replace("<tb", "\t<tb"), "line 3 has a tab"),
        (clean.replace('"', "'"), "line 1 has single quotes"),
        (clean.replace(" cnt=", "\n  cnt = "), "line 4 has single quotes or extra space"),
    ];
    for (text, warning) in variants {
        let imported = read(&text).unwrap();
        assert_eq!(imported.programs, [program(&clean)]);
        assert!(imported.obstacles[0].reason.starts_with(warning), "{:?}", imported.obstacles);
    }
    let harmless =
        format!("<!-- a comment -->\n{}", clean.replace("/>", " />").replace('\n', "\r\n"));
    assert_eq!(read(&harmless).unwrap().obstacles, []);
}

#[test]
fn a_malformed_file_is_refused_with_its_line() {
    let cases = [
        (r#"type="rrc""#, r#"type="ra""#, r#"line 10: type="ra" is not one of s, r, rcs,"#),
        (r#" cnt="1""#, "", "line 4: <step> lacks the attribute cnt"),
        (r#"cnt="1""#, r#"cnt="1.5""#, r#"line 4: cnt="1.5" is not a whole number from 0 up"#),
        (r#"cnt="1""#, r#"cnt="4294967296""#, r#"line 4: cnt="4294967296" is too large"#),
        (r#"ngpus="2""#, r#"ngpus="3""#, "line 16: ngpus is 3, but there is no <gpu> with id 2"),
        (r#"ngpus="2""#, r#"ngpus="0""#, "line 1: ngpus must be from 1 to 2048, not 0"),
        (r#"gpu id="1""#, r#"gpu id="0""#, "line 8: a second <gpu> has id 0"),
        (r#"tb id="1""#, r#"tb id="2""#, "line 15: rank 1 has no <tb> with id 1"),
        ("</tb>\n", "", "line 6: "),
        ("</algo>\n", "", "line 16: the file is cut off inside a <algo> element"),
        ("</algo>", "</algo><algo>", "line 16: a second <algo> starts here"),
        ("</gpu>", "<step/></gpu>", "line 7: <step> belongs directly in <tb>"),
        ("</gpu>", &"<a>".repeat(100_000), "line 7: elements are nested more than 32 deep"),
    ];
    for (old, new, message) in cases {
        let error = error(&allreduce().replacen(old, new, 1));
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn no_damage_makes_the_reader_panic() {
    let clean = allreduce();
    let pieces =
        ["", "<", ">", "/", "\"", "-1", "0", "99999999999", "é", "<tb>", "</gpu>", "&", "<!--"];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let start = rng.usize(..clean.len());
        let end = clean.len().min(start + rng.usize(..4));
        let damaged = [&clean[..start], rng.choice(pieces).unwrap(), &clean[end..]].concat();
        for program in read(&damaged).map_or(vec![], |imported| imported.programs) {
            if verify(&program).is_ok() {
                round_trip(&program);
            }
        }
    }
    assert!((0..clean.trim_end().len()).all(|length| read(&clean[..length]).is_err()));
}

#[test]
fn published_programs_are_judged_as_their_index_says() {
    let Some(corpus) = needs::path_from("COLLSYNTH_CORPUS") else { return };
    let load = |name: &str| std::fs::read_to_string(corpus.join("msccl-xml").join(name)).unwrap();
    let index: serde_json::Value = serde_json::from_str(&load("index.json")).unwrap();
    for entry in index["files"].as_array().unwrap() {
        let name = entry["file"].as_str().unwrap();
        let program = program(&load(name));
        assert_eq!(program.steps(), entry["total_steps"], "{name}");
        let is_sound = entry["symbolic_check"] == "correct";
        assert_eq!(verify(&program).is_ok(), is_sound, "{name}");
        if is_sound {
            round_trip(&program);
            assert!(write(&program, Some(Runtime::Msccl)).is_ok(), "{name}");
        }
    }
}
