//! The inputs that fuzzing starts from, and those with which it has found a fault; and XML beside a second parser.

use space_model::xml::Document;
use test_support::world::REPOSITORY;

#[test]
fn every_kept_input_is_read_or_refused() {
    for (name, parser) in fuzz::ALL {
        for input in std::fs::read_dir(format!("{REPOSITORY}/fuzz/inputs/{name}")).unwrap().flatten() {
            println!("{}", input.path().display());
            let is_accepted = parser(&std::fs::read(input.path()).unwrap()).is_some();
            assert!(is_accepted || !input.file_name().to_string_lossy().starts_with("good"));
        }
    }
}

#[test]
fn whatever_xml_we_accept_another_parser_reads_the_same_way() {
    let seed = "<!--c--><p:a xmlns:p='u' xmlns=\"v\" p:x='1&amp;\t' y=\"&#x41;\">t&lt;<![CDATA[<&]]><b xml:lang='é'/><?pi d?>\n<c xmlns=''>&#10;</c></p:a>";
    let pieces = [
        "<", ">", "&", ";", "'", "\"", ":", "/", "-", "--", "]]>", "=", " ", "?", "!", "x", "xml", "xmlns",
        "é", "\u{feff}", "<b>", "</b>", "#",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let mut accepted = 0;
    for _ in 0..30_000 {
        let mut text = String::from(seed);
        for _ in 0..random.usize(1..3) {
            let at = text.floor_char_boundary(random.usize(..=text.len()));
            let end = text.floor_char_boundary(at + random.usize(..3));
            text.replace_range(
                at..end,
                if random.bool() { pieces[random.usize(..pieces.len())] } else { "" },
            );
        }
        let Ok(ours) = Document::parse(&text) else { continue };
        accepted += 1;
        for text in [ours.text(), &ours.root().to_string()] {
            let theirs = roxmltree::Document::parse(text).unwrap_or_else(|error| panic!("{text}: {error}"));
            fuzz::assert_same_tree(ours.root(), theirs.root_element(), text);
        }
    }
    assert!(accepted > 1000, "{accepted}");
}
