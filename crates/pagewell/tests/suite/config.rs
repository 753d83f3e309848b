//! Configuration: sizes, errors, files and serde.

use std::time::Duration;

use pagewell::config::{ConfigError, Period};
use pagewell::pool::Classes;
use pagewell::storage::{Limits, Sharing, SimStorage};
use pagewell::{
    ByteSize, Error, Lifetime, MemoryConfiguration, MemoryKind, PoolConfiguration, Preset,
};

use crate::support::*;

fn error_on(limits: Limits, text: &str) -> ConfigError {
    let made = MemoryConfiguration::from_toml(text)
        .map_err(Error::from)
        .and_then(|config| Memory::new(SimStorage::with_limits(limits), config));
    match made {
        Err(Error::Config(error)) => error,
        other => panic!("{text:?} gave {other:?}"),
    }
}

#[test]
fn sizes_are_read_as_people_write_them() {
    let sizes = [
        ("6GiB", 6 * GIB),
        (" 6 gb ", 6_000_000_000),
        ("1.5G", 3 * GIB / 2),
        (".5ki", 512),
        ("1_000 bytes", 1000),
        ("0", 0),
        ("18446744073709551615", u64::MAX),
    ];
    for (text, bytes) in sizes {
        assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
    }
    for text in ["", "GiB", "-1", "1,5G", "1.5", "1.2.3G", "16EiB", "1 furlong", "1kéb", "1e3"] {
        assert!(text.parse::<ByteSize>().is_err(), "{text}");
    }
    let shown = [0, 1023, 1536, u64::MAX].map(|bytes| ByteSize(bytes).to_string());
    assert_eq!(shown, ["0 B", "1023 B", "1.50 KiB", "16.00 EiB"]);
}

#[test]
fn an_error_names_the_line_the_key_and_the_nearest_word() {
    let pool = |keys: &str| format!("limit = '1GiB'\n[[pool]]\n{keys}");
    let wrong = [
        ("limt = 1".into(), "limt", 1, Some("limit")),
        ("\npreset = 'slised'".into(), "preset", 2, Some("sliced")),
        ("limit = '6 GiBs'".into(), "limit", 1, None),
        ("limit = -1".into(), "limit", 1, None),
        ("ceiling = 0.9".into(), "ceiling", 1, None),
        ("ceiling = '1.5'".into(), "ceiling", 1, None),
        ("ceiling = 'non'".into(), "ceiling", 1, Some("none")),
        ("limit = '101%'".into(), "limit", 1, None),
        ("limit = 6GiB".into(), "limit", 1, None),
        ("[cleanup]\nevery = 0".into(), "cleanup.every", 2, None),
        ("[cleanup]\nevery = 'nevr'".into(), "cleanup.every", 2, Some("never")),
        ("pool = []".into(), "pool", 1, None),
        ("preset = 'auto'\n[[pool]]\ntype = 'direct'".into(), "preset", 1, None),
        (pool("typ = 'sliced'"), "pool[0].typ", 3, Some("type")),
        (pool("up_to = 1"), "pool[0].type", 2, None),
        (pool("type = 'exclusiv'"), "pool[0].type", 3, Some("exclusive")),
        (pool("type = 'sliced'\nup_to = '1MiB'"), "pool[0].up_to", 4, None),
        (pool("type = 'sliced'\nkind = 1"), "pool", 2, None),
        (pool("type = 'sliced'\n[[pool]]\ntype = 'direct'"), "pool[1].up_to", 4, None),
        (pool("type = 'sliced'\npage_size = 0"), "pool[0].page_size", 4, None),
        (pool("type = 'sliced'\nheadroom = 0.5"), "pool[0].headroom", 4, None),
        (
            pool("type = 'sliced'\nlifetime = 'persistant'"),
            "pool[0].lifetime",
            4,
            Some("persistent"),
        ),
        (pool("type = 'sliced'\npreallocate = '2GiB'"), "pool[0].preallocate", 4, None),
        (pool("type = 'direct'\npreallocate = 1"), "pool[0].preallocate", 4, None),
        (pool("type = 'exclusive'\npreallocate = 1"), "pool[0].preallocate", 4, None),
        (pool("type = 'size-class'\nclasses = 33"), "pool[0].classes", 4, None),
        (pool("type = 'size-class'\nsmallest = 2\nlargest = 1"), "pool[0].smallest", 4, None),
    ];
    for (text, key, line, suggestion) in wrong {
        let error = error_on(Limits::new(256, 8 * GIB).with_capacity(8 * GIB), &text);
        assert_eq!(
            (error.key.as_deref().unwrap_or(""), error.line, error.suggestion.as_deref()),
            (key, Some(line), suggestion),
            "{error}"
        );
    }
}

#[test]
fn what_the_storage_cannot_serve_is_an_error() {
    let plain = Limits::new(256, GIB);
    assert!(error_on(plain, "limit = '80%'").cause.contains("capacity"));
    assert!(error_on(plain, "preset = 'virtual'").cause.contains("map pages"));
    assert!(
        error_on(plain.with_sharing(Sharing::Never), "preset = 'sliced'").cause.contains("share")
    );
    let odd = Memory::new(SimStorage::with_limits(Limits::new(100, GIB)), Preset::Auto);
    assert!(matches!(odd, Err(Error::Storage(_))));
}

#[test]
fn auto_picks_the_leanest_strategy_that_is_always_correct() {
    let plain = Limits::new(256, GIB);
    let all = [plain.with_mapping(MIB), plain, plain.with_sharing(Sharing::Restricted)];
    let picked = all.map(|limits| {
        sim_on(SimStorage::with_limits(limits), Preset::Auto).1.usage().pools.pop().unwrap().name
    });
    assert_eq!(picked, ["virtual", "sliced", "exclusive"]);
    assert_eq!(sim(MemoryConfiguration::new().limit_percent(12.5)).1.usage().limit, Some(10 * GIB));
}

#[test]
fn every_setting_survives_toml_json_and_postcard() {
    let classes = PoolConfiguration::size_class().classes(Classes::Steps(8)).borrow(1.5);
    let config = MemoryConfiguration::new()
        .limit(u64::MAX)
        .max_cached(GIB + 1)
        .cleanup(Period::Time(Duration::from_millis(1500)))
        .pool(classes.smallest(KIB).largest(MIB).up_to(MIB).max_parked(0).cleanup(Period::Never))
        .pool(PoolConfiguration::exclusive().kind(MemoryKind::new(7)).cleanup(Period::Reserves(9)))
        .pool(
            PoolConfiguration::custom("mine")
                .lifetime(Lifetime::Persistent)
                .text("a", "b")
                .number("c", 0.5)
                .flag("d", true),
        )
        .pool(PoolConfiguration::sliced().page_size(MIB).preallocate(MIB).headroom(2.0));
    let json = serde_json::to_string(&config).unwrap();
    let copies: [MemoryConfiguration; 3] = [
        toml(&config.to_toml()),
        serde_json::from_str(&json).unwrap(),
        postcard::from_bytes(&postcard::to_allocvec(&config).unwrap()).unwrap(),
    ];
    for copy in copies {
        assert_eq!(copy.to_toml(), config.to_toml());
    }
    let wrong = serde_json::from_str::<MemoryConfiguration>(&json.replace("borrow", "borow"));
    assert!(wrong.unwrap_err().to_string().contains("did you mean `borrow`"));
}

#[test]
fn deep_nesting_in_a_binary_format_is_an_error() {
    // A list of one list of one list, and so on.
    let nested = [5, 1].repeat(1 << 20);
    assert!(postcard::from_bytes::<MemoryConfiguration>(&nested).is_err());
}

#[test]
fn files_are_read_as_editors_save_them() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("memory.toml");
    let load = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        MemoryConfiguration::from_file(&path)
    };
    let text = "\u{feff}limit = '6 gb'\r\npreset = 'Size_Class'\r\n";
    let wide = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect::<Vec<u8>>();
    for bytes in [text.into(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
        let usage = sim(load(&bytes).unwrap()).1.usage();
        assert_eq!((usage.limit, &*usage.pools[0].name), (Some(6_000_000_000), "size-class"));
    }
    assert!(load(&[0xff]).unwrap_err().cause.contains("UTF-8"));
    assert!(load(&vec![b' '; 2 << 20]).unwrap_err().cause.contains("1 MiB"));
}

#[test]
fn the_environment_overrides_the_code() {
    const INSIDE: &str = "PAGEWELL_TEST_CHILD";
    if std::env::var_os(INSIDE).is_some() {
        let config = config(Preset::Sliced).limit(MIB).with_env().unwrap();
        let usage = sim(config).1.usage();
        return assert_eq!((usage.limit, &*usage.pools[0].name), (Some(GIB), "direct"));
    }
    // Other tests run on other threads, so the variables are set in a process of their own.
    let directory = tempfile::tempdir().unwrap();
    let [file, trace] = ["memory.toml", "trace.csv"].map(|name| directory.path().join(name));
    std::fs::write(&file, "limit = '1GiB'\npreset = 'exclusive'").unwrap();
    let child = std::process::Command::new(std::env::current_exe().unwrap())
        .arg("the_environment_overrides_the_code")
        .envs([(INSIDE, "1"), ("PAGEWELL_PRESET", "direct")])
        .envs([("PAGEWELL_CONFIG", &file), ("PAGEWELL_RECORD", &trace)])
        .output()
        .unwrap();
    assert!(child.status.success() && trace.exists(), "{child:?}");
}
