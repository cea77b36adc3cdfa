//! Tables, workbooks and sample sheets.

use std::io::{Cursor, Write};
use test_support::world::World;

#[test]
fn a_table_that_could_be_misread_is_refused() {
    let world = World::without_server();
    for (table, words, cause) in [
        ("drug dose\na 1\n", "{drug} {dose}", "the header gives {drug dose}"),
        ("a,1\nb,2\n", "{1} {2}", "needs a header row"),
        ("a\nb\n", "{}", "use --each-line"),
        ("sample,type\ns1,control\ns2,name\ns3,x\n", "{name}", "line 1 looks like the header"),
        ("id\tsize\na\t\"5 in\nb\t3\nc\t6 in\"\n", "{size}", "line 2: a quote opens"),
    ] {
        world.write("table", table);
        world.sh(&format!("space submit --dry-run --table table -- echo {words}")).ends(2, cause);
    }
}

#[test]
fn a_placeholder_of_a_sample_sheet_names_the_staged_file() {
    let world = World::without_server();
    for name in [
        "raw/S1.fq",
        "raw/S1.fq.i",
        "abs/S1.fq",
        "abs/S1.fq.i",
        "here/S1.fq",
        "here/in/S2.fq",
        "here/in/S2.fq.i",
    ] {
        world.write(name, format!("{name}\n"));
    }
    let absolute = world.path("abs/S1.fq").display().to_string();
    world.write("here/sheet.csv", format!("r1,r2\n../raw/S1.fq,{absolute}\n{absolute},S1.fq\nin/S2.fq,\n"));
    let code = "echo {r1} {r2} $(cat {r1} {r1}.i; [ -z {r2} ] || cat {r2})";
    let inputs = "--input {r1} --input {r1}.i --input {r2}";
    assert_eq!(
        world.sh(&format!("cd here; space run --local --table sheet.csv {inputs} --shell -- '{code}'")).ok(),
        "S1.fq r2/S1.fq raw/S1.fq raw/S1.fq.i abs/S1.fq\n\
         r1/S1.fq S1.fq abs/S1.fq abs/S1.fq.i here/S1.fq\n\
         in/S2.fq  here/in/S2.fq here/in/S2.fq.i\n"
    );
}

/// An .xlsx file with the sheets S0, S1 and so on. The styles 1 to 5 are `000`, `0%`, the short date, `0.00` and `dd.mm.yyyy`.
fn workbook(sheets: &[String]) -> Vec<u8> {
    let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
    let mut add = |name: &str, text: String| {
        archive.start_file(name, zip::write::SimpleFileOptions::default()).unwrap();
        archive.write_all(text.as_bytes()).unwrap();
    };
    let kinds = "http://schemas.openxmlformats.org/officeDocument/2006/relationships";
    let link = |id: &str, kind: &str, target: &str| {
        format!(r#"<Relationship Id="{id}" Type="{kinds}/{kind}" Target="{target}"/>"#)
    };
    let (mut names, mut links) = (String::new(), String::new());
    for (number, sheet) in sheets.iter().enumerate() {
        names += &format!(r#"<sheet name="S{number}" r:id="r{number}"/>"#);
        links += &link(&format!("r{number}"), "worksheet", &format!("worksheets/{number}.xml"));
        add(&format!("xl/worksheets/{number}.xml"), format!("<worksheet>{sheet}</worksheet>"));
    }
    add(
        "_rels/.rels",
        format!("<Relationships>{}</Relationships>", link("r", "officeDocument", "xl/workbook.xml")),
    );
    add("xl/workbook.xml", format!(r#"<workbook xmlns:r="{kinds}"><sheets>{names}</sheets></workbook>"#));
    add("xl/_rels/workbook.xml.rels", format!("<Relationships>{links}</Relationships>"));
    let styles = [0, 164, 9, 14, 2, 165].map(|id| format!(r#"<xf numFmtId="{id}"/>"#)).concat();
    let formats =
        r#"<numFmt numFmtId="164" formatCode="000"/><numFmt numFmtId="165" formatCode="dd\.mm\.yyyy"/>"#;
    add(
        "xl/styles.xml",
        format!("<styleSheet><numFmts>{formats}</numFmts><cellXfs>{styles}</cellXfs></styleSheet>"),
    );
    archive.finish().unwrap().into_inner()
}

/// One column.
fn sheet(header: &str, cells: &[&str]) -> String {
    let rows: String = cells.iter().map(|cell| format!("<row>{cell}</row>")).collect();
    format!(r#"<sheetData><row><c t="inlineStr"><is><t>{header}</t></is></c></row>{rows}</sheetData>"#)
}

#[test]
fn a_workbook_gives_the_values_that_its_sheet_shows() {
    let world = World::without_server();
    let dry = |table: &str| world.sh(&format!("space submit --dry-run --table {table} -- echo {{v}}"));
    let shown = [
        (r#"<c s="1"><v>7</v></c>"#, "007"),
        (r#"<c s="2"><v>0.05</v></c>"#, "5%"),
        (r#"<c s="3"><v>45352</v></c>"#, "2024-03-01"),
        (r#"<c s="4"><v>1.5</v></c>"#, "1.50"),
        (r#"<c s="4"><v>1.005</v></c>"#, "1.01"),
        (r#"<c s="4"><v>-0.001</v></c>"#, "0.00"),
        (r#"<c s="5"><v>45352</v></c>"#, "01.03.2024"),
        ("<c><f>0.1+0.2</f><v>0.30000000000000004</v></c>", "0.3"),
        ("<c><v>123456789012</v></c>", "123456789012"),
        (r#"<c t="b"><v>1</v></c>"#, "TRUE"),
    ];
    let values = sheet("v", &shown.map(|(cell, _)| cell));
    world.write("book.xlsx", workbook(&[sheet("notes", &[r#"<c t="e"><v>#N/A</v></c>"#]), values.clone()]));
    let jobs: String =
        (1..).zip(shown).map(|(index, (_, value))| format!("{index}\techo {value}\n")).collect();
    assert_eq!(dry("book.xlsx").ok(), jobs);

    let faulty = [r#"<c t="e"><v>#DIV/0!</v></c>"#, "<c><f>1+1</f></c>"].map(|cell| sheet("v", &[cell]));
    world.write("book.xlsx", workbook(&[&[values], &faulty[..]].concat()));
    dry("book.xlsx").ends(2, "--table FILE:S0");
    assert_eq!(dry("book.xlsx:S0").ok(), jobs);
    dry("book.xlsx:S1").ends(2, "cell A2: it holds an error");
    dry("book.xlsx:S2").ends(2, "cell A2: its formula has not been calculated");
    dry("book.xlsx:S3").ends(2, r#"its sheets are "S0", "S1", "S2""#);
    dry(&world.write("cut.xlsx", b"PK\x03\x04")).ends(2, "cannot be read as a workbook");
}
