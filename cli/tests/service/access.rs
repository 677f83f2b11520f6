//! TLS, tokens and limits.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use collsynth_client::{Client, ConnectOptions};
use tempfile::TempDir;
use tonic::Code;

use crate::postgres::{Postgres, as_owner};
use crate::support::*;

#[tokio::test]
async fn over_tls_each_role_may_do_only_its_own_work() {
    let (postgres, folder) = (Postgres::start(), TempDir::new().unwrap());
    let certify = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test \
                   -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    assert!(
        Command::new("openssl")
            .args(certify.split_whitespace())
            .current_dir(&folder)
            .output()
            .unwrap()
            .status
            .success()
    );
    let token = |role: &str| format!("{role}-0123456789abcdef");
    let tokens = ["agent", "scheduler", "operator"].map(|role| format!("{role} {}\n", token(role)));
    std::fs::write(folder.path().join("tokens"), tokens.concat()).unwrap();
    let serve = format!(
        "serve --database-url {} --tokens tokens --tls-cert cert --tls-key key",
        postgres.url
    );
    let server = Server::start(collsynth(&serve).current_dir(&folder));

    let (mut id, request) = (String::new(), small(0));
    for (role, expected) in [
        ("operator", [Code::Ok; 3]),
        ("scheduler", [Code::Ok, Code::Ok, Code::PermissionDenied]),
        ("agent", [Code::PermissionDenied, Code::Ok, Code::PermissionDenied]),
        ("stranger", [Code::Unauthenticated; 3]),
    ] {
        std::fs::write(folder.path().join(role), token(role)).unwrap();
        let options = ConnectOptions {
            token_file: Some(folder.path().join(role)),
            ca_file: Some(folder.path().join("cert")),
            insecure: false,
        };
        let client = Client::connect(&server.url, &options).await.unwrap();
        let planned =
            client.request_plan(&request, NO_SEARCH).await.map(|answer| id = answer.plan.id);
        let results =
            [planned, client.fetch_plan(&id).await.map(drop), client.pin_plan(&id).await.map(drop)];
        assert_eq!(
            results.map(|result| result.map_or_else(|error| error.code(), |()| Code::Ok)),
            expected,
            "{role}"
        );

        let mut curl = Command::new("curl");
        curl.args([
            "--fail",
            "--cacert",
            "cert",
            "--noproxy",
            "*",
            "--user",
            &format!("me:{}", token(role)),
            &server.url,
        ]);
        assert_eq!(
            curl.current_dir(&folder).output().unwrap().status.success(),
            role == "operator"
        );
    }
    assert!(Client::connect(&server.url, &ConnectOptions::default()).await.is_err());

    let mut only_http_1 = Command::new("curl");
    only_http_1.args(["--fail", "--http1.1", "--cacert", "cert", "--noproxy", "*"]);
    only_http_1.arg(format!("{}/healthz", server.url)).current_dir(&folder);
    assert!(only_http_1.output().unwrap().status.success());
}

#[tokio::test]
async fn a_token_leaves_loopback_in_clear_only_if_the_caller_says_so() {
    let (postgres, folder) = (Postgres::start(), TempDir::new().unwrap());
    let server = Server::on(&postgres, "--workers 0");
    std::fs::write(folder.path().join("token"), "0123456789abcdef").unwrap();
    // Linux takes this address for the machine itself, so it leads to the test's own server.
    let elsewhere = server.url.replace("127.0.0.1", "0.0.0.0");
    let status = |mut command: Command, url: &str| {
        command.args(["--token-file", "token", "--server", url]).current_dir(&folder);
        let output = command.output().unwrap();
        (output.status.code(), String::from_utf8(output.stderr).unwrap().contains("--insecure"))
    };
    assert_eq!(status(collsynth("node list"), &server.url), (Some(0), false));
    assert_eq!(status(collsynth("node list --insecure"), &elsewhere), (Some(0), false));
    for command in [collsynth("node list"), collsynth_agent("run abcdef --device host")] {
        assert_eq!(status(command, &elsewhere), (Some(2), true));
    }
    let mut agent = Agent::command(folder.path(), &elsewhere, "a", "-t ring:3 --token-file token");
    let said = Process::start(agent.current_dir(&folder).stderr(Stdio::piped())).refusal(2);
    assert!(said.contains("--insecure"), "{said}");
}

#[tokio::test]
async fn without_tokens_another_user_may_ask_and_read_but_change_nothing() {
    if !nix::unistd::Uid::effective().is_root() {
        assert!(std::env::var_os("COLLSYNTH_NO_SKIPS").is_none(), "this test needs root");
        return;
    }
    let (postgres, folder) = (Postgres::start(), TempDir::new().unwrap());
    let server = Server::on(&postgres, "");
    // That user may be unable to walk to the checkout.
    std::fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    let program = folder.path().join("collsynth");
    std::fs::copy(collsynth("").get_program(), &program).unwrap();
    let as_nobody = |words: &str| {
        let mut command = as_owner(Command::new(&program));
        command.args(words.split_whitespace()).args(["--server", &server.url]).current_dir("/");
        command.output().unwrap()
    };
    let ask = "plan allreduce -t ring:3 -s 1K --budget 0s";
    assert!(as_nobody(ask).status.success());
    let id = server.json(ask)["id"].as_str().unwrap().to_owned();
    create_job(&server, "j", "a:0,1");
    for words in ["show ID", "cache show ID", "cache list", "job show j", "node list"] {
        assert!(as_nobody(&words.replace("ID", &id)).status.success(), "{words}");
    }
    let changes =
        ["ban", "pin", "unpin", "evict", "cancel"].map(|verb| format!("cache {verb} {id}"));
    let others = ["job end j", "job create k --ranks a:0,1 --need allreduce:1M", "node run a abcd"];
    for words in changes.iter().map(String::as_str).chain(others) {
        let said = String::from_utf8(as_nobody(words).stderr).unwrap();
        assert!(said.contains("only its own user and root"), "{words}: {said}");
    }
    server.json(&format!("cache ban {id}"));
}

#[tokio::test]
async fn a_password_does_not_stay_in_the_process_list() {
    let postgres = Postgres::start();
    let url = postgres.url.replace("test@", "test:hunter2@");
    let server = Server::start(&mut collsynth(&format!("serve --workers 0 --database-url={url}")));
    let worker = Process::start(&mut collsynth(&format!("worker --database-url {url} --json")));
    server.client().await.request_plan(&small(0), NO_SEARCH).await.unwrap();
    for process in [&server.process, &worker] {
        assert!(!process.command_line().contains("hunter2"));
    }
}

#[test]
fn an_open_address_needs_tls_and_tokens_or_a_flag() {
    // An address for documentation, which no machine has, so nothing could listen on it.
    let output = collsynth("serve --listen 192.0.2.1:7470").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8(output.stderr).unwrap().contains("--insecure"));
}

#[tokio::test]
async fn a_full_queue_and_too_many_calls_are_refused_for_now() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0 --max-queued 1 --max-rate 5");
    let client = server.client().await;
    let waiting = client.clone();
    tokio::spawn(async move { waiting.request_plan(&small(0), NO_SEARCH).await });
    until(async || postgres.count("entries").await == 1).await;
    let error = client.request_plan(&small(1), NO_SEARCH).await.unwrap_err();
    assert!(error.is_transient() && error.reason().unwrap() == "QUEUE_FULL");
    assert_eq!(postgres.count("entries").await, 1);
    let calls = futures::future::join_all((0..50).map(|_| client.stats())).await;
    assert!(
        calls
            .into_iter()
            .any(|call| call.is_err_and(|error| error.reason().unwrap() == "RATE_LIMITED"))
    );
}
