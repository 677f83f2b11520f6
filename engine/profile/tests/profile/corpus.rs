//! Other people's files.

use collsynth_profile::Profile;
use itertools::Itertools;
use serde_json::{Value, json};

use crate::{needs, pairs, refusal, totals, workload};

#[test]
fn every_file_of_the_corpus_gives_its_counts_or_says_what_it_lacks() {
    let Some(corpus) = needs::path_from("COLLSYNTH_CORPUS") else { return };
    let read = |name: &str| std::fs::read(corpus.join("traces").join(name)).unwrap();
    let all: serde_json::Map<String, Value> =
        serde_json::from_slice(&read("expected.json")).unwrap();
    for (name, expected) in all {
        let mut profile = Profile::default();
        let result = profile.read("", &read(&name)[..]);
        let Some(records) =
            expected["records"].as_object().or(expected["user_annotations"].as_object())
        else {
            assert!(result.unwrap_err().to_string().contains("lacks the calls"), "{name}");
            continue;
        };
        let workload = profile.finish();
        let plain = |name: &str| {
            name.to_lowercase().replace(['_', '-'], "").replace("nccl:", "").replace("base", "")
        };
        let wanted = records.iter().map(|(name, calls)| (plain(name), calls.as_u64().unwrap()));
        let wanted = wanted.sorted().collect_vec();
        let found = workload.operations.iter().map(|it| (plain(it.collective), it.calls));
        assert_eq!(found.collect_vec(), wanted, "{name}");
        let calls: u64 = wanted.iter().map(|(_, calls)| calls).sum();
        let has_others = expected["opcount_mentions"].as_u64().is_some_and(|all| all > calls);
        assert_eq!(workload.skipped_lines > 0, has_others, "{name}");
    }
    let mut disagreeing = workload(&[read("excerpt-ranks-disagree.log")]);
    let disagreement = disagreeing.communicators.remove(0).disagreement.unwrap();
    assert!(
        disagreement.starts_with("call 1 is allreduce") && disagreement.contains("GPU 2 of node01")
    );
    let runs = workload(&[read("nccl-2.12-allreduce-32ranks.log")]);
    assert_eq!(runs.gpus, 32);
    assert!(runs.communicators.iter().all(|it| it.disagreement.is_none()));
    let needs = workload(&[read("nccl-2.27-allreduce-tuning.log")]).needs;
    assert_eq!(needs.iter().map(|need| need.calls).sum::<u64>(), 495);
}

#[test]
fn files_that_users_have_had_trouble_with_give_their_right_values() {
    let Some(corpus) = needs::path_from("COLLSYNTH_CORPUS") else { return };
    let (folder, read) = (corpus.join("reports"), |path| std::fs::read(path).unwrap());
    let all: Vec<Value> = serde_json::from_slice(&read(folder.join("expected.json"))).unwrap();
    let cases = all.iter().filter(|case| case["args"][0] == "profile").collect_vec();
    assert!(!cases.is_empty());
    for case in cases {
        let (path, right) = (folder.join(case["files"][0].as_str().unwrap()), &case["right"]);
        let files = match std::fs::read_dir(&path) {
            Ok(files) => files.map(|file| read(file.unwrap().path())).collect(),
            Err(_) => vec![read(path.clone())],
        };
        if right["message"].is_string() {
            let said = refusal(&files[0]);
            assert!(["no calls of NCCL", "dispatch", "combine"].iter().all(|it| said.contains(it)));
            continue;
        }
        let workload = workload(&files);
        let found = json!({
            "operations": Value::from_iter(totals(&workload).into_iter().map(|(name, calls, bytes)| (name, json!([calls, bytes])))),
            "pairs (from --csv)": Value::from_iter(pairs(&workload).into_iter().map(|(from, to, bytes)| (format!("{from}->{to}"), bytes))),
            "skipped_lines": workload.skipped_lines,
        });
        for (field, value) in right.as_object().unwrap().iter().filter(|(field, _)| *field != "why")
        {
            assert_eq!(&found[field], value, "{path:?}");
        }
    }
}
