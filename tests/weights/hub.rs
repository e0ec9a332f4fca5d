//! Downloads and the cache.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use safetensors::Dtype::BF16;
use serde_json::{Value, json};
use specflow::backend::Device;
use specflow::engine::{Engine, Limits, Model};
use specflow::weights::{Checkpoint, Folder, Hub};

use crate::mock_hub::{COMMIT, Fault, MockHub, TOKEN, blob_name};
use crate::tensors::{Tensor, assert_weight, named, serialize};
use crate::{assert_refused, write};

const INDEX: &str = "transformer/diffusion_pytorch_model.safetensors.index.json";
const VAE: &str = "vae/model.safetensors";

fn weight() -> Tensor {
    Tensor::random(BF16, &[20, 20], 0)
}

fn shard(module: &str) -> Vec<u8> {
    serialize(&named(&[(&format!("{module}.weight"), &weight())]), &[])
}

fn hub() -> MockHub {
    let index = json!({"weight_map": {"a.weight": "part 1.safetensors", "b.weight": "part 2.safetensors"}});
    MockHub::new(&[
        ("specflow.json", b"{}"),
        ("transformer/config.json", b"[7]"),
        (INDEX, index.to_string().as_bytes()),
        ("transformer/part 1.safetensors", &shard("a")),
        ("transformer/part 2.safetensors", &shard("b")),
        (VAE, &shard("conv")),
    ])
}

fn cached(hub: &MockHub, path: &str) -> PathBuf {
    hub.cache.path().join("models--org--model").join(path)
}

fn snapshot(hub: &MockHub, name: &str) -> PathBuf {
    cached(hub, &format!("snapshots/{COMMIT}/{name}"))
}

fn open_vae(hub: &MockHub) -> anyhow::Result<Checkpoint> {
    Checkpoint::open(&hub.locate("org/model/vae")?)
}

#[track_caller]
fn assert_reads_transformer(folder: &Folder) {
    assert_eq!(folder.json::<[u8; 1]>("config.json").unwrap(), [7]);
    assert!(!folder.contains("chat_template.jinja"));
    let checkpoint = Checkpoint::open(folder).unwrap();
    ["a", "b"].iter().for_each(|module| assert_weight(&checkpoint, module, &[20, 20], &weight().values));
}

#[test]
fn only_the_files_that_are_read_are_downloaded_and_only_once() {
    let hub = hub();
    let model = hub.locate("org/model").unwrap();
    assert!(model.contains(VAE) && model.contains("vae") && !model.contains("va"));
    assert_reads_transformer(&model.part("transformer").unwrap());
    let downloads = hub.requests().into_iter().filter(|request| request.target.starts_with("/file/"));
    assert!(downloads.map(|request| request.target.starts_with("/file/transformer/")).eq([true; 4]));
    assert_reads_transformer(&hub.locate("org/model/transformer").unwrap());
    assert!(hub.requests().iter().map(|request| &request.target).eq(["/api/models/org/model/revision/main"]));
    assert_reads_transformer(&hub.locate(&format!("org/model@{COMMIT}/transformer/")).unwrap());
    hub.assert_not_asked();
}

#[test]
fn downloads_lie_where_python_looks_for_them() {
    let hub = hub();
    open_vae(&hub).unwrap();
    let blob = blob_name(VAE, &shard("conv"));
    assert_eq!(fs::read_to_string(cached(&hub, "refs/main")).unwrap(), COMMIT);
    assert_eq!(fs::read_link(snapshot(&hub, VAE)).unwrap(), Path::new("../../../blobs").join(&blob));
    let tree: Value =
        serde_json::from_slice(&fs::read(cached(&hub, &format!("trees/{COMMIT}.json"))).unwrap()).unwrap();
    assert_eq!((&tree["format_version"], &tree["files"][VAE]["lfs_sha256"]), (&json!(1), &json!(blob)));
    fs::remove_file(cached(&hub, "blobs").join(blob)).unwrap();
    open_vae(&hub).expect("a link without its blob is replaced");
}

#[test]
fn a_cache_without_a_listing_serves_a_machine_without_a_network() {
    let mut hub = hub();
    write(&cached(&hub, "refs"), "main", COMMIT);
    write(&cached(&hub, ".no_exist").join(COMMIT), "transformer/chat_template.jinja", "");
    for (name, content) in hub.state().files.iter().filter(|(name, _)| name.starts_with("transformer/")) {
        write(&snapshot(&hub, ""), name, content);
    }
    hub.state().fault = Fault::HangsUp;
    let transformer = hub.locate("org/model/transformer").unwrap();
    assert_eq!(hub.requests().len(), 1);
    assert_reads_transformer(&transformer);
    hub.assert_not_asked();
    assert!(!transformer.contains("unknown.json") && !transformer.contains("other.json"));
    assert_eq!(hub.requests().len(), 1);
    assert_refused(transformer.text("unknown.json"), &["unknown.json is not in the cache", "cannot reach"]);
    hub.settings.is_offline = true;
    assert_reads_transformer(&hub.locate("org/model/transformer").unwrap());
    assert_refused(open_vae(&hub), &["HF_HUB_OFFLINE"]);
    assert_refused(hub.locate("org/model@v2"), &["org/model@v2", "not in the cache", "HF_HUB_OFFLINE"]);
    hub.assert_not_asked();
}

/// A hub whose branch has moved since its transformer was cached. Only `specflow.json` has changed.
fn moved_hub() -> MockHub {
    let hub = hub();
    assert_eq!(manifest(hub.locate("org/model")), "{}");
    assert_reads_transformer(&hub.locate("org/model/transformer").unwrap());
    hub.requests();
    let mut state = hub.state();
    state.files.insert("specflow.json".into(), b"[]".into());
    (state.head, state.commit) = ("f".repeat(40), "f".repeat(40));
    drop(state);
    hub
}

fn manifest(folder: anyhow::Result<Folder>) -> String {
    folder.unwrap().text("specflow.json").unwrap()
}

#[test]
fn a_branch_that_has_moved_is_followed_and_only_its_changes_are_downloaded() {
    let mut hub = moved_hub();
    assert_eq!(manifest(hub.locate("org/model")), "[]");
    assert_reads_transformer(&hub.locate("org/model/transformer").unwrap());
    let targets = hub.requests().into_iter().map(|request| request.target);
    assert!(targets.filter(|target| target.starts_with("/file/")).eq(["/file/specflow.json"]));
    assert_eq!(manifest(hub.locate(&format!("org/model@{COMMIT}"))), "{}");
    hub.settings.is_offline = true;
    assert_eq!(manifest(hub.locate("org/model")), "[]");
    hub.assert_not_asked();
}

#[test]
fn a_branch_that_cannot_be_updated_comes_from_the_cache() {
    for fault in [Fault::HangsUp, Fault::StaysSilent, Fault::Answers(503), Fault::Answers(401)] {
        let mut hub = moved_hub();
        hub.state().fault = fault;
        hub.settings.update_timeout = Some(Duration::from_millis(100));
        assert_eq!(manifest(hub.locate("org/model")), "{}");
    }
    let hub = moved_hub();
    hub.state().commit = COMMIT.into();
    assert_eq!(manifest(hub.locate("org/model")), "{}", "the new commit has no listing");
    let hub = moved_hub();
    write(&cached(&hub, "snapshots"), &hub.state().head, "");
    assert_eq!(manifest(hub.locate("org/model")), "{}", "the cache cannot take the new commit");
}

#[test]
fn a_job_that_resumes_can_keep_to_the_cached_commit() {
    let hub = moved_hub();
    let pinned = Hub::new(hub.settings.clone()).without_updates();
    assert_eq!(manifest(Folder::locate_with("nano", &pinned).unwrap().part("org/model")), "{}");
    hub.assert_not_asked();
    assert_eq!(manifest(Folder::locate_with("org/model@new", &pinned)), "[]");
}

#[test]
fn all_parts_of_a_model_come_from_one_commit() {
    let hub = hub();
    let model = hub.locate("org/model@refs%2Fpr%2F1").unwrap();
    assert_eq!(hub.requests()[0].target, "/api/models/org/model/revision/refs%2Fpr%2F1");
    hub.state().head = "f".repeat(40);
    fs::remove_file(cached(&hub, "refs/refs/pr/1")).unwrap();
    assert_reads_transformer(&model.part("org/model@refs%2Fpr%2F1/transformer").unwrap());
}

#[test]
fn the_token_goes_to_the_hub_alone() {
    let hub = hub();
    assert_reads_transformer(&hub.locate("org/model/transformer").unwrap());
    let (to_hub, to_others): (Vec<_>, Vec<_>) =
        hub.requests().into_iter().partition(|request| request.headers["host"].starts_with("127.0.0.1"));
    assert!(to_hub.iter().all(|request| request.headers["authorization"] == format!("Bearer {TOKEN}")));
    assert!(to_others.iter().map(|request| request.headers.get("authorization")).eq([None; 4]));
}

#[test]
fn the_token_stays_out_of_messages() {
    let mut hub = hub();
    for token in [TOKEN.to_owned(), format!("{TOKEN}\nsecond line")] {
        hub.settings.token = Some(token);
        assert!(!format!("{:?}", hub.locate("org/absent").err().unwrap()).contains(TOKEN));
    }
}

#[test]
fn a_broken_download_never_passes_for_whole_and_is_resumed() {
    for fault in [Fault::None, Fault::IgnoresRanges] {
        let hub = hub();
        hub.state().fault = Fault::EndsAt(400);
        assert_refused(open_vae(&hub), &[VAE, "broke off"]);
        assert!(!snapshot(&hub, VAE).exists() && !cached(&hub, "blobs").join(blob_name(VAE, &shard("conv"))).exists());
        hub.state().fault = fault;
        assert_weight(&open_vae(&hub).unwrap(), "conv", &[20, 20], &weight().values);
        assert_eq!(hub.requests().last().unwrap().headers["range"], "bytes=400-");
    }
}

#[test]
fn transfers_that_make_progress_may_break_any_number_of_times() {
    let hub = hub();
    hub.state().fault = Fault::CutOff(30);
    assert_weight(&open_vae(&hub).unwrap(), "conv", &[20, 20], &weight().values);
}

#[test]
fn a_busy_hub_is_waited_for_as_long_as_it_asks_but_not_for_ever() {
    let mut hub = hub();
    // Only a client that follows the header can finish.
    hub.settings.retry_delay = Duration::from_secs(1 << 20);
    hub.state().fault = Fault::Busy(100);
    assert_refused(hub.locate("org/model"), &["429"]);
    hub.state().fault = Fault::Busy(3);
    let vae = hub.locate("org/model/vae").unwrap();
    hub.state().fault = Fault::Busy(3);
    Checkpoint::open(&vae).unwrap();
}

#[test]
fn a_lost_connection_is_waited_for_only_if_the_hub_has_answered() {
    let hub = hub();
    hub.state().fault = Fault::Away(1);
    assert_refused(hub.locate("org/model"), &["cannot reach"]);
    let vae = hub.locate("org/model/vae").unwrap();
    hub.state().fault = Fault::Away(3);
    Checkpoint::open(&vae).unwrap();
}

#[test]
fn a_refused_token_is_named() {
    let hub = hub();
    hub.state().fault = Fault::Answers(401);
    assert_refused(hub.locate("org/model"), &["token has expired"]);
}

#[test]
fn the_partial_file_of_another_process_is_copied_and_never_written_to() {
    let (hub, content) = (hub(), shard("conv"));
    let theirs = write(&cached(&hub, "blobs"), &format!("{}.incomplete", blob_name(VAE, &content)), &content[..300]);
    let still_open = fs::File::open(&theirs).unwrap();
    assert_weight(&open_vae(&hub).unwrap(), "conv", &[20, 20], &weight().values);
    assert_eq!(hub.requests().last().unwrap().headers["range"], "bytes=300-");
    assert_eq!((still_open.metadata().unwrap().len(), fs::read_dir(cached(&hub, "blobs")).unwrap().count()), (300, 1));
}

#[test]
fn requests_go_through_the_proxy_unless_their_host_is_exempt() {
    let (mut hub, proxy) = (hub(), hub());
    hub.settings.proxy = Some(proxy.settings.endpoint.clone());
    assert!(hub.locate("org/model").is_err() && !proxy.requests().is_empty());
    hub.assert_not_asked();
    hub.settings.no_proxy = "localhost, 127.0.0.1".into();
    open_vae(&hub).unwrap();
    proxy.assert_not_asked();
}

fn language_model_hub() -> MockHub {
    let names =
        ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];
    let contents = names.map(|name| fs::read(Path::new("tests/fixtures/qwen2").join(name)).unwrap());
    MockHub::new(&names.into_iter().zip(contents.iter().map(Vec::as_slice)).collect::<Vec<_>>())
}

#[test]
fn too_little_memory_shows_before_any_weights_are_downloaded() {
    let hub = language_model_hub();
    let mut config: Value = serde_json::from_slice(&hub.state().files["config.json"]).unwrap();
    config["num_hidden_layers"] = 200.into();
    hub.state().files.insert("config.json".into(), config.to_string().into());
    let (model, limits) = (
        Model::open(hub.locate("org/model").unwrap()).unwrap(),
        Limits { max_model_len: 1 << 28, ..Limits::default() },
    );
    assert_refused(Engine::load(&Device::cpu(), &model, limits), &["too little cpu memory"]);
    assert!(hub.requests().iter().all(|request| !request.target.ends_with(".safetensors")));
}

#[test]
fn a_model_has_one_identity_on_the_hub_and_on_disk() {
    let identity = |folder| Model::open(folder).unwrap().identity().unwrap();
    let on_hub = identity(language_model_hub().locate("org/model").unwrap());
    assert_eq!(on_hub, identity(Folder::new("tests/fixtures/qwen2")));
    assert_ne!(on_hub, identity(Folder::new("tests/fixtures/llama")));
}

#[test]
fn a_large_files_hash_is_remembered_until_the_file_changes() {
    let mut hub = hub();
    hub.settings.assets = Some(hub.cache.path().join("assets"));
    let (folder, mut content) = (hub.cache.path().join("local"), vec![b'a'; 16 << 20]);
    let identity = || {
        let folder = hub.locate(folder.to_str().unwrap()).unwrap();
        folder.text("large").and_then(|_| folder.identity()).unwrap()
    };
    let path = write(&folder, "large", &content);
    let (first, modified) = (identity(), path.metadata().unwrap().modified().unwrap());
    assert_eq!(identity(), first);
    let entry = fs::read_dir(hub.cache.path().join("assets/specflow/sha256")).unwrap().next().unwrap().unwrap();
    fs::write(entry.path(), "0".repeat(64)).unwrap();
    let planted = identity();
    content[12_345_678] = b'b';
    fs::File::options().write(true).open(write(&folder, "large", &content)).unwrap().set_modified(modified).unwrap();
    assert!(planted != first && ![first, planted].contains(&identity()));
}

#[test]
fn content_with_the_wrong_hash_is_not_kept() {
    let hub = hub();
    hub.state().fault = Fault::WrongContent;
    assert_refused(open_vae(&hub), &[VAE, "hash"]);
    assert_refused(hub.locate("org/model").unwrap().text("specflow.json"), &["specflow.json", "hash"]);
    hub.state().fault = Fault::None;
    open_vae(&hub).unwrap();
}

#[test]
fn two_readers_of_one_cache_share_a_download() {
    let hub = hub();
    let folders = [(); 2].map(|()| hub.locate("org/model/transformer").unwrap());
    std::thread::scope(|scope| folders.iter().for_each(|folder| _ = scope.spawn(|| assert_reads_transformer(folder))));
    assert_eq!(hub.requests().iter().filter(|request| request.target.starts_with("/file/")).count(), 4);
}

#[test]
fn names_from_the_hub_stay_inside_the_cache() {
    let hub = hub();
    let absolute = hub.cache.path().join("planted");
    for (path, oid, cause) in [
        ("../../planted", COMMIT, "outside the repository"),
        (absolute.to_str().unwrap(), COMMIT, "outside the repository"),
        ("planted", "../../planted", "no valid hash"),
    ] {
        hub.state().extra_entry = Some(json!({"type": "file", "path": path, "oid": oid, "size": 1}));
        assert_refused(hub.locate("org/model"), &["planted", cause]);
    }
    hub.state().head = "../../planted".into();
    assert_refused(hub.locate("org/model"), &["as the commit"]);
    assert_eq!(fs::read_dir(hub.cache.path()).unwrap().count(), 0);
}
