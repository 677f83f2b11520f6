use collsynth_model::*;
use collsynth_topology::*;
fn main() {
    let args: Vec<String> = std::env::args().collect();
    let kind: Kind = args[1].parse().unwrap();
    let n: usize = args[2].parse().unwrap();
    let size = parse_size(&args[3]).unwrap();
    let healthy = named_with("dgx-h100", &Options::default()).unwrap().to_json();
    let mut texts = vec![healthy.clone(); n];
    for f in args[4].split(',') {
        let v: Vec<usize> = f.split(':').map(|x| x.parse().unwrap()).collect();
        let mut j: serde_json::Value = serde_json::from_str(&texts[v[0]]).unwrap();
        let nic = &mut j["switches"][1 + v[1]];
        if v[2] == 0 {
            nic["down"] = true.into()
        } else {
            nic["bandwidth"] = format!("{} Gb/s", v[2]).into()
        }
        texts[v[0]] = j.to_string();
    }
    let nodes: Vec<Node> =
        texts.iter().map(|t| Node::parse(t, &Options::default()).unwrap()).collect();
    let good = Node::parse(&healthy, &Options::default()).unwrap();
    let names: Vec<String> = (0..n).map(|i| i.to_string()).collect();
    let one = ClusterNetwork::default()
        .topologies(&[(0..n)
            .map(|i| Member { name: &names[i], node: &good, domain: i, gpus: vec![0] })
            .collect()])
        .remove(0)
        .unwrap();
    let base = collsynth_simulate::predict_nccl(&one, &Collective::new(kind, n, 0).unwrap(), size)
        .unwrap()
        .time_us;
    let t0 = std::time::Instant::now();
    let all = ClusterNetwork::default()
        .topologies(&[(0..n)
            .map(|i| Member { name: &names[i], node: &nodes[i], domain: i, gpus: (0..8).collect() })
            .collect()])
        .remove(0)
        .unwrap();
    let order: Vec<usize> = (0..8 * n).map(|r| r % 8 * n + r / 8).collect();
    let request = Request::new(
        all.renumbered(&order),
        Collective::in_lockstep(kind, 8 * n, 8).unwrap(),
        size,
    )
    .unwrap();
    let (plan, trace) = collsynth_synthesize::quick_with_trace(&request).unwrap();
    if std::env::var("V").is_ok() {
        println!("{}", trace.lines.join("\n"));
    }
    let legs = plan.program.legs.as_ref().unwrap();
    let tiles =
        (size as f64 / plan.program.buffer_chunks() as f64 / plan.program.tile_bytes as f64).ceil();
    println!(
        "{:.3} bound {:.3} healthy {base:.0} chunks {} legs {} wires {} lanes {} tiles {tiles} {:.2}s",
        plan.predicted_us / base,
        plan.bound_us / base,
        plan.program.chunks,
        legs.list.len(),
        legs.wires(),
        legs.lanes,
        t0.elapsed().as_secs_f64()
    );
}
