//! The traces that come with the crate.

macro_rules! traces {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../traces/", $name, ".csv.gz")) as &[u8])),*]
    };
}

/// The name and the file of each bundled trace, for [`Trace::read`](crate::Trace::read). Each is
/// every device allocation of a PyTorch program on an H100.
pub fn bundled() -> impl ExactSizeIterator<Item = (&'static str, &'static [u8])> {
    traces![
        "bert_serve",
        "gnn_train",
        "gpt2_train",
        "llama_generate",
        "llama_varlen_train",
        "moe_train",
        "resnet50_train",
        "streams_serve"
    ]
    .into_iter()
}
