//! `pagewell convert`.

use crate::Folder;

#[test]
fn another_format_becomes_our_csv() {
    let folder = Folder::new().with("in", "id,lower,upper,size\na,0,2,512\nb,1,3,64\n");
    let expected = "op,id,bytes,stream\nalloc,0,512,0\nalloc,1,64,0\nfree,0,,\nfree,1,,\n";
    assert_eq!(folder.ok("convert in").stdout, expected);
    assert_eq!(folder.ok("convert - -o out.csv < in").stdout, "");
    assert_eq!(folder.read("out.csv"), expected);

    folder.ok("convert in -o out.csv.gz");
    assert_eq!(std::fs::read(folder.path("out.csv.gz")).unwrap()[..2], [0x1f, 0x8b]);
    assert_eq!(folder.ok("convert out.csv.gz").stdout, expected);
}

#[test]
fn an_unfinished_recording_converts_with_a_warning() {
    let folder = Folder::new().with("cut.csv", "op,id,bytes,stream\nalloc,1,8,0\nalloc,2,40");
    let ran = folder.ok("convert cut.csv");
    assert_eq!(ran.stdout, "op,id,bytes,stream\nalloc,0,8,0\n");
    assert!(ran.stderr.starts_with("warning: \"cut.csv\": line 3: "), "{ran:?}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_an_error() {
    Folder::new().refused("convert small.csv -o /dev/full", "cannot write \"/dev/full\"");
}
