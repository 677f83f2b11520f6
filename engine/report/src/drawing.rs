//! A topology as an SVG picture.

use std::f64::consts::TAU;

use collsynth_model::{Link, LinkKind, SwitchKind, Topology, Vertex, Wiring, graph};
use itertools::Itertools;

const BOX: (f64, f64) = (76.0, 28.0);
const COLUMN: f64 = 92.0;
const ROW: f64 = 90.0;
const MARGIN: f64 = 56.0;
const LEGEND_ROW: f64 = 20.0;
const MAX_LEGEND_ROWS: usize = 12;
/// GPUs that are linked directly read best on a circle while they are few, and spreading takes long.
const SPREAD: std::ops::RangeInclusive<usize> = 9..=300;
const RELAXATIONS: usize = 200;

type Point = (f64, f64);

/// GPUs with only direct links stand in a circle, or spread out. With switches they stand in a row,
/// the NVSwitches above them and the way to the network below. A wider line is a faster link.
pub fn draw(topology: &Topology) -> String {
    draw_with(topology, None)
}

/// `loads` has a CSS class and a title for each link, which then has a line of its own.
pub(crate) fn draw_with(topology: &Topology, loads: Option<&[(&str, String)]>) -> String {
    let wiring = topology.wiring();
    let in_rows = !wiring.switches.is_empty();
    let places = if in_rows { rows(wiring) } else { spread(wiring) };
    let width = places.iter().map(|place| place.0 + MARGIN).fold(280.0, f64::max);
    let bottom = places.iter().map(|place| place.1 + MARGIN).fold(0.0, f64::max);
    let fastest = wiring.links.iter().map(|link| link.bandwidth).fold(0.0, f64::max);
    let stroke = |link: &Link| {
        let thickness = 1.0 + 5.0 * link.bandwidth / fastest;
        let colour = if loads.is_some() { "currentColor" } else { style(link.kind).1 };
        format!(r#"stroke="{colour}" stroke-width="{thickness:.1}""#)
    };

    let mut parts = Vec::new();
    let names = (0..wiring.vertices()).map(|vertex| short_name(wiring, vertex)).collect_vec();
    for (index, link) in wiring.links.iter().enumerate() {
        let back = wiring.links.binary_search_by_key(&(link.to, link.from, link.kind), |back| {
            (back.from, back.to, back.kind)
        });
        let two_way = loads.is_none()
            && back.is_ok_and(|back| wiring.links[back].bandwidth == link.bandwidth);
        if two_way && link.from > link.to {
            continue;
        }
        let path = path(places[link.from], places[link.to], in_rows, two_way);
        let (arrow, word) =
            if two_way { ("", "and") } else { (r#" marker-mid="url(#arrow)""#, "to") };
        let title =
            format!("{} {word} {}: {} GB/s", names[link.from], names[link.to], link.bandwidth);
        let (class, title) = loads.map_or(("link", title), |loads| loads[index].clone());
        parts.push(format!(r#"<path class="{class}" d="{path}" fill="none" opacity="0.75" {}{arrow}><title>{title}</title></path>"#, stroke(link)));
    }
    for (vertex, (&(x, y), name)) in places.iter().zip(&names).enumerate() {
        let fill = if vertex < wiring.gpus() { "#d9ecd0" } else { "#eeeeee" };
        let (w, h) = BOX;
        parts.push(format!(
            r##"<rect x="{:.0}" y="{:.0}" width="{w}" height="{h}" rx="5" fill="{fill}" stroke="#555"/><text x="{x:.0}" y="{:.0}" text-anchor="middle">{name}</text>"##,
            x - w / 2.0,
            y - h / 2.0,
            y + 4.0
        ));
    }
    let classes = wiring.links.iter().unique_by(|link| (link.kind, link.bandwidth.to_bits()));
    let classes =
        classes.sorted_by(|a, b| a.kind.cmp(&b.kind).then(b.bandwidth.total_cmp(&a.bandwidth)));
    let mut y = bottom;
    for link in classes.take(if loads.is_some() { 0 } else { MAX_LEGEND_ROWS }) {
        parts.push(format!(
            r#"<path d="M18 {y:.0}h40" {}/><text x="68" y="{:.0}">{}, {} GB/s</text>"#,
            stroke(link),
            y + 4.0,
            style(link.kind).0,
            (link.bandwidth * 1e3).round() / 1e3
        ));
        y += LEGEND_ROW;
    }
    format!(
        r##"<svg class="map" role="img" aria-label="The topology" xmlns="http://www.w3.org/2000/svg" width="{width:.0}" height="{y:.0}" viewBox="0 0 {width:.0} {y:.0}" font-family="sans-serif" font-size="11">
<marker id="arrow" markerUnits="userSpaceOnUse" markerWidth="14" markerHeight="14" refX="7" refY="7" orient="auto"><path d="M0 0L14 7L0 14z" fill="#333"/></marker>
<rect width="100%" height="100%" fill="#fff"/>
{}
</svg>
"##,
        parts.join("\n")
    )
}

fn style(kind: LinkKind) -> (&'static str, &'static str) {
    match kind {
        LinkKind::Nvlink => ("NVLink/xGMI", "#009e73"),
        LinkKind::Pcie => ("PCIe", "#0072b2"),
        LinkKind::Socket => ("CPU to CPU", "#cc79a7"),
        LinkKind::Network => ("Network", "#d55e00"),
    }
}

/// A kind of link as people call it.
pub fn link_kind_name(kind: LinkKind) -> &'static str {
    style(kind).0
}

/// The model's name, short enough for a box.
fn short_name(wiring: &Wiring, vertex: Vertex) -> String {
    wiring.vertex_name(vertex).replace("PCIe switch", "PCIe").replace("network switch", "Switch")
}

/// Two halves of a curve, so that an arrow has a middle to stand on. Links within a row bow
/// upward, and the two directions of an unequal pair bow apart.
fn path(from: Point, to: Point, in_rows: bool, two_way: bool) -> String {
    let (dx, dy) = (to.0 - from.0, to.1 - from.1);
    let mut middle = (from.0 + dx / 2.0, from.1 + dy / 2.0);
    if in_rows && dy == 0.0 {
        middle.1 -= (20.0 + dx.abs() / 6.0).min(ROW + MARGIN / 2.0);
    }
    if !two_way {
        let aside = 10.0 / dx.hypot(dy);
        middle = (middle.0 - dy * aside, middle.1 + dx * aside);
    }
    let before = (middle.0 - dx / 4.0, middle.1 - dy / 4.0);
    let after = (middle.0 + dx / 4.0, middle.1 + dy / 4.0);
    let [a, b, c, d, e] = [from, before, middle, after, to].map(|(x, y)| format!("{x:.0} {y:.0}"));
    format!("M{a}Q{b} {c}Q{d} {e}")
}

/// Starts from a circle, and moves each GPU until distances on the page are like those in the
/// graph (stress majorization).
fn spread(wiring: &Wiring) -> Vec<Point> {
    let (gpus, apart) = (wiring.gpus(), COLUMN * 1.3);
    let radius = (gpus as f64 * apart / TAU).max(COLUMN);
    let on_circle = |gpu| (TAU * gpu as f64 / gpus as f64).sin_cos();
    let mut places = (0..gpus).map(on_circle).map(|(x, y)| (radius * x, -radius * y)).collect_vec();
    let hops = SPREAD.contains(&gpus).then(|| graph::all_hops(&neighbours(wiring)));
    // Where all pairs are near, nothing is better than the circle.
    let hops = hops.filter(|hops| hops.iter().flatten().max().is_some_and(|&most| most > 2));
    for (hops, pass, gpu) in itertools::iproduct!(&hops, 0..RELAXATIONS, 0..gpus) {
        let (mut sum, mut weights) = ((0.0, 0.0), 0.0);
        for other in (0..gpus).filter(|&other| other != gpu) {
            let (here, there) = (places[gpu], places[other]);
            let wanted = apart * f64::from(hops[gpu][other]).min(gpus as f64);
            // Far pairs count as much as near ones at first, which unfolds the drawing.
            let weight = wanted.powi(if pass < RELAXATIONS / 2 { 0 } else { -2 });
            let stretch = wanted / (here.0 - there.0).hypot(here.1 - there.1).max(1e-9);
            sum.0 += weight * (there.0 + stretch * (here.0 - there.0));
            sum.1 += weight * (there.1 + stretch * (here.1 - there.1));
            weights += weight;
        }
        places[gpu] = (sum.0 / weights, sum.1 / weights);
    }
    let corner = places.iter().fold(places[0], |a, b| (a.0.min(b.0), a.1.min(b.1)));
    places.iter().map(|(x, y)| (MARGIN + x - corner.0, MARGIN + y - corner.1)).collect()
}

fn neighbours(wiring: &Wiring) -> Vec<Vec<Vertex>> {
    let mut neighbours = vec![Vec::new(); wiring.vertices()];
    for link in &wiring.links {
        neighbours[link.from].push(link.to);
        neighbours[link.to].push(link.from);
    }
    neighbours
}

/// Each switch stands as near as there is room to the middle of what it serves.
fn rows(wiring: &Wiring) -> Vec<Point> {
    let (neighbours, count) = (neighbours(wiring), wiring.vertices());
    let is_below =
        |&vertex: &Vertex| matches!(wiring.switch_kind(vertex), None | Some(SwitchKind::Nic));
    let depths = graph::hops(count, (0..count).filter(is_below), |near| neighbours[near].clone());
    let row_of = |vertex: Vertex| match wiring.switch_kind(vertex) {
        Some(SwitchKind::Nvswitch) => (0, 0),
        None => (1, 0),
        Some(SwitchKind::Pcie) => (2, depths[vertex]),
        Some(SwitchKind::Cpu) => (3, 0),
        Some(SwitchKind::Nic) => (4, 0),
        Some(SwitchKind::Network) => (5, depths[vertex]),
    };
    let rows = (0..wiring.vertices()).into_group_map_by(|&vertex| row_of(vertex));
    let rows = rows.into_iter().sorted().map(|(_, row)| row).collect_vec();
    let has_nvswitch = rows[0][0] >= wiring.gpus();
    let mut order = (0..rows.len()).collect_vec();
    order.swap(0, usize::from(has_nvswitch));

    let mut places: Vec<Option<Point>> = vec![None; wiring.vertices()];
    for row in order {
        let wanted = rows[row].iter().map(|&vertex| {
            let placed = neighbours[vertex].iter().filter_map(|&other| places[other]).collect_vec();
            (placed.iter().map(|place| place.0).sum::<f64>() / placed.len().max(1) as f64, vertex)
        });
        let y = MARGIN + ROW * (row + usize::from(!has_nvswitch)) as f64;
        let mut free = MARGIN;
        for (x, vertex) in wanted.sorted_by(|a, b| a.0.total_cmp(&b.0)) {
            places[vertex] = Some((x.max(free), y));
            free = x.max(free) + COLUMN;
        }
    }
    places.into_iter().flatten().collect()
}
