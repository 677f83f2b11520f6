//! Plots and pages, read back as XML.

#[path = "../../../bench/predict/ring.rs"]
mod ring;

use collsynth_browser::Browser;
use collsynth_model::{Kind, Protocol, Runtime, Topology};
use collsynth_report::{Axis, Plot, Point, ProgramPage, Scale, Series, Style};
use collsynth_topology::{Options, named, named_with};
use roxmltree::{Document, Node, ParsingOptions};

const MARKUP: &str = "</title><script>alert(\"&\")</script>";

fn parse(text: &str) -> Document<'_> {
    Document::parse_with_options(text, ParsingOptions { allow_dtd: true, ..<_>::default() })
        .unwrap()
}

fn all<'a>(document: &'a Document, tag: &str) -> Vec<Node<'a, 'a>> {
    document.descendants().filter(|node| node.tag_name().name() == tag).collect()
}

fn texts<'a>(document: &'a Document, tag: &str) -> Vec<&'a str> {
    all(document, tag).iter().filter_map(Node::text).map(str::trim).collect()
}

fn plot(x: Scale, y: Scale, series: Vec<Series>) -> String {
    Plot { title: MARKUP.into(), x: Axis::new("x", x), y: Axis::new("y", y), series }.to_svg()
}

fn page(topology: &Topology, channels: u32) -> String {
    let program = ring::ring(Kind::Allgather, topology.gpus(), channels, Protocol::Simple);
    let facts = [(MARKUP, MARKUP.to_owned())];
    let (size, runtime) = (1 << 34, Runtime::Agent);
    let page =
        ProgramPage { title: MARKUP, facts: &facts, program: &program, topology, size, runtime };
    page.to_html().unwrap()
}

#[test]
fn points_lie_on_their_scales_and_text_stays_text() {
    let labelled = Point { x: 1_048_576.0, y: 100.0, label: Some(MARKUP.into()) };
    let points = [(1.0, 1.0).into(), (1024.0, 10.0).into(), labelled, (0.0, f64::NAN).into()];
    let svg = plot(Scale::Bytes, Scale::Log, vec![Series::new(MARKUP, Style::Points, points)]);
    let document = parse(&svg);
    let circles = all(&document, "circle");
    assert_eq!(circles.len(), 3 + 1, "three points and the legend's");
    for axis in ["cx", "cy"] {
        let at = |index: usize| circles[index].attribute(axis).unwrap().parse::<i32>().unwrap();
        assert!((at(2) - 2 * at(1) + at(0)).abs() <= 2 && at(0) != at(1));
    }
    let texts = texts(&document, "text");
    assert_eq!(texts.iter().filter(|&&text| text == MARKUP).count(), 3);
    assert!(texts.contains(&"4 KiB") && texts.contains(&"50"), "{texts:?}");
}

#[test]
fn any_data_makes_a_plot() {
    for scale in [Scale::Linear, Scale::Log, Scale::Bytes] {
        for values in [&[][..], &[0.0], &[5.0], &[7.0, 7.01], &[-3.0, 1e-9, 1e15, f64::INFINITY]] {
            let series = [Style::Line, Style::Dashed, Style::Points].map(|style| {
                Series::new("name", style, values.iter().map(|&value| (value, value)))
            });
            assert!(texts(&parse(&plot(scale, scale, series.to_vec())), "text").contains(&"name"));
        }
    }
}

#[test]
fn a_page_shows_which_links_are_full_and_what_each_block_does() {
    let html = page(&named("full:4").unwrap(), 2);
    let document = parse(&html);
    let of_class = |tag, class| {
        all(&document, tag).iter().filter(|node| node.attribute("class") == Some(class)).count()
    };
    assert_eq!((of_class("path", "full"), of_class("path", "idle")), (4, 8));
    assert_eq!(of_class("rect", "forward"), 2 * of_class("rect", "send"));
    assert!(texts(&document, "text").contains(&"block 1 from 3 to 1"));
    assert!(html.contains("the first 16 of 2048 tiles"));
    assert!(all(&document, "script").is_empty());
    for tag in ["title", "h1", "th", "td"] {
        assert_eq!(texts(&document, tag)[0], MARKUP);
    }
}

#[test]
fn a_large_program_makes_a_small_page_that_says_what_it_leaves_out() {
    let options = Options { nodes: Some(32), ..Options::default() };
    let html = page(&named_with("dgx-a100", &options).unwrap().topology, 8);
    parse(&html);
    assert!(html.len() < 4 << 20, "{} bytes", html.len());
    assert!(html.contains("too large to draw") && html.contains("of 256 ranks are drawn"));
}

#[test]
fn in_a_browser_the_page_stands_alone_and_opens_a_ranks_timeline() {
    let mut browser = Browser::start();
    browser.open_html(&page(&named("dgx-a100").unwrap(), 2));
    assert_eq!(browser.texts("h1"), [MARKUP]);
    let labels = Vec::from_iter((0..8).map(|gpu| format!("GPU {gpu}")));
    assert_eq!(browser.texts(".map text")[..8], labels);
    assert_eq!(browser.texts("svg.rows").len(), 2);
    browser.click("details:last-of-type summary");
    assert_eq!(browser.texts("svg.rows").len(), 3);
    assert!(browser.texts("svg.rows text").contains(&"block 1 from 6 to 0".to_owned()));

    let cut_off = "[...document.querySelectorAll('.map *, [open] .rows *')].filter(part => {
        const [inner, outer] = [part, part.closest('svg')].map(it => it.getBoundingClientRect());
        return inner.width > 0 && (inner.left < outer.left || inner.right > outer.right);
    }).map(part => part.outerHTML).join()";
    assert_eq!(browser.evaluate(cut_off), "");
    assert!(!browser.overflows_at(1280) && !browser.overflows_at(420));
    assert_eq!((browser.requests().len(), browser.problems()), (1, &[][..]));
}
