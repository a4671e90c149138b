//! Which messages are copies of one another.

use super::*;
use crate::model::receipt::{Receipt, ReceiptScope};

const ID: &str = "0123456789abcdef";
const SCOPE: ReceiptScope<'_> = ReceiptScope { agent: "a", owner: Some("o"), tenant: Some("t") };

fn sent(change: impl FnOnce(&mut Message)) -> Message {
    let mut message = Message { message_id: ID.to_owned(), ..message("hi") };
    change(&mut message);
    message
}

fn receipt(message: &Message, scope: &ReceiptScope<'_>) -> Receipt {
    Receipt::of(message, scope, 7).unwrap().expect("a receipt")
}

#[test]
fn an_id_under_sixteen_bytes_gets_no_receipt() {
    for (id, has_receipt) in [("", false), (&ID[1..], false), (ID, true), ("éééééééé", true)]
    {
        let receipt = Receipt::of(&sent(|it| it.message_id = id.to_owned()), &SCOPE, 7).unwrap();
        assert_eq!(receipt.map(|it| it.keep_ms), has_receipt.then_some(7), "{id}");
    }
}

#[test]
fn the_key_holds_the_scope_and_the_ids_and_the_content_holds_the_message() {
    let (plain, named) = (|| sent(|_| {}), || Some("x".to_owned()));
    let first = receipt(&plain(), &SCOPE);
    #[rustfmt::skip]
    let table = [
        //                                                                           same key, content
        (plain(),                                SCOPE,                                 true,  true),
        (plain(),                                ReceiptScope { agent: "b", ..SCOPE },         false, true),
        (plain(),                                ReceiptScope { owner: Some("p"), ..SCOPE },   false, true),
        (plain(),                                ReceiptScope { owner: None, ..SCOPE },        false, true),
        (plain(),                                ReceiptScope { tenant: None, ..SCOPE },       false, true),
        (plain(), ReceiptScope { agent: "ao", owner: Some(""), ..SCOPE },                      false, true),
        (plain(), ReceiptScope { owner: Some("t"), tenant: Some("o"), ..SCOPE },               false, true),
        (sent(|it| it.message_id.push('0')),     SCOPE,                                 false, false),
        (sent(|it| it.task_id = named()),        SCOPE,                                 false, false),
        (sent(|it| it.context_id = named()),     SCOPE,                                 true,  false),
        (sent(|it| it.parts.clear()),            SCOPE,                                 true,  false),
        (sent(|it| it.role = Role::Agent),       SCOPE,                                 true,  false),
    ];
    for (case, (message, scope, same_key, same_content)) in table.into_iter().enumerate() {
        let other = receipt(&message, &scope);
        let same = (other.key == first.key, other.content == first.content);
        assert_eq!(same, (same_key, same_content), "case {case}");
    }
}

/// Replicas of different releases must agree on it.
#[test]
fn the_key_is_a_fixed_hash() {
    assert_eq!(
        receipt(&sent(|_| {}), &SCOPE).key,
        "3255062db31b5b0c83ad7146f43c1a96156edf353af0610bb8b7aed5671cf660"
    );
}

#[test]
fn the_order_of_metadata_makes_no_difference() {
    let content = |keys: Vec<i32>| {
        let pairs = || keys.iter().map(|key| (key.to_string(), json!(key)));
        let metadata = pairs().chain([("nested".to_owned(), pairs().collect())]).collect();
        receipt(&sent(|it| it.metadata = Some(metadata)), &SCOPE).content
    };
    assert_eq!(content((0..20).collect()), content((0..20).rev().collect()));
    assert_ne!(content((0..20).collect()), content((0..19).collect()));
}

#[test]
fn a_message_that_is_too_deep_to_store_is_refused() {
    let deep = (0..200).fold(json!(0), |inner, _| Value::Array(vec![inner]));
    let message = sent(|it| it.metadata = Some([("deep".to_owned(), deep)].into()));
    assert!(matches!(Receipt::of(&message, &SCOPE, 7), Err(Error::Invalid(_))));
}
