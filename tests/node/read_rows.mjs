// Reads a run as docs/reference/wire-format.md describes, and prints each row once, in order, as JSON.
// Usage: node read_rows.mjs RUN_DIRECTORY
// Exits 0 at the end of the run, 1 if anything was lost, and 2 if it could not read to the end.
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { decode, encode } from "@msgpack/msgpack";
import { Dealer, Subscriber } from "zeromq";

const ROW_BYTES = 36;
const UNKNOWN_VALUE = -(2n ** 63n);
const KINDS = ["compute", "communication", "copy", "sync", "other"];
const STATUSES = ["ok", "unfinished", "no_start"];
const RECEIVE_TIMEOUT_MS = 30_000;

// A send timeout of 0 queues at once, so that both receiving loops can send.
const controlSocket = new Dealer({
  sendTimeout: 0,
  sendHighWaterMark: 0,
  receiveTimeout: RECEIVE_TIMEOUT_MS,
  linger: 1000,
});
const dataSocket = new Subscriber({ linger: 0 });
const endpoints = new Set();
// By channel id: `number` and `tasks` count the messages and tasks that were delivered or lost, and
// `publishedMessages` counts the messages that are known to exist.
const channels = new Map();
let newestChannel = 0;
let hasEnded = false;
// The channels to fetch from, in order. A request is outstanding only for the first.
const fetchQueue = new Set();

const sendRequest = (request) => controlSocket.send(encode(request));

function exitWithError(reason) {
  console.error(reason);
  process.exit(2);
}

const formatInteger = (value) => (value === UNKNOWN_VALUE ? null : String(value));
const unpackDimensions = (value) =>
  value === UNKNOWN_VALUE ? null : [value & 0xffffffffn, (value >> 32n) & 0xffffn, (value >> 48n) & 0xffffn].map(Number);
const ATTRIBUTE_DECODERS = new Map([
  ["launch_ns", formatInteger],
  ["sequence", formatInteger],
  ["grid", unpackDimensions],
  ["block", unpackDimensions],
]);

// The attribute columns are optional, both in a message and for a client.
function decodeAttributes(header, body, columnsOffset, taskIndex) {
  const attributes = {};
  for (const [columnIndex, name] of (header.attributes ?? []).entries()) {
    const value = body.readBigInt64LE(columnsOffset + 8 * (columnIndex * header.tasks + taskIndex));
    if (ATTRIBUTE_DECODERS.has(name)) attributes[name] = ATTRIBUTE_DECODERS.get(name)(value);
  }
  return attributes;
}

function* decodeRows(header, body) {
  const nameTableOffset = header.rows * ROW_BYTES;
  const nameBytesOffset = nameTableOffset + 4 * (header.names + 1);
  const getNameOffset = (index) => nameBytesOffset + body.readUInt32LE(nameTableOffset + 4 * index);
  const readName = (index) => body.toString("utf8", getNameOffset(index), getNameOffset(index + 1)).split("\0")[0];
  const names = Array.from({ length: header.names }, (_, index) => readName(index));
  let taskIndex = 0;
  for (let rowOffset = 0; rowOffset < nameTableOffset; rowOffset += ROW_BYTES) {
    const subtask = body.readInt32LE(rowOffset + 24);
    yield {
      device: header.device,
      stream: body.readUInt32LE(rowOffset + 16),
      task: body.readUInt32LE(rowOffset + 20),
      subtask: subtask === -1 ? null : subtask,
      name: names[body.readUInt16LE(rowOffset + 28)],
      kernel: names[body.readUInt16LE(rowOffset + 30)],
      type: names[body.readUInt16LE(rowOffset + 32)],
      start_ns: formatInteger(body.readBigInt64LE(rowOffset)),
      end_ns: formatInteger(body.readBigInt64LE(rowOffset + 8)),
      status: STATUSES[body[rowOffset + 35]],
      kind: KINDS[body[rowOffset + 34]],
      ...(subtask === -1 && decodeAttributes(header, body, getNameOffset(header.names), taskIndex++)),
    };
  }
}

function addChannel(id, number = 0, tasks = 0) {
  channels.set(id, { id, number, tasks, publishedMessages: number, isClosed: false });
}

function addChannelsThrough(channelId) {
  while (newestChannel < channelId) addChannel(++newestChannel);
}

function connectEndpoints(names) {
  for (const name of names) {
    if (!endpoints.has(name)) dataSocket.connect(`ipc://${name}`);
    endpoints.add(name);
  }
}

const isLagging = (channel) => channel.number < channel.publishedMessages;

function sendNextFetch() {
  const [channel] = fetchQueue;
  if (!channel) return;
  channel.isFinalFetch = hasEnded;
  sendRequest({ type: "fetch", channel: channel.id, number: channel.number });
}

function enqueueFetch(channel) {
  const wasIdle = fetchQueue.size === 0;
  fetchQueue.add(channel);
  if (wasIdle) sendNextFetch();
}

function advanceCursor(channel, number, tasks) {
  Object.assign(channel, { number, tasks });
  sendRequest({ type: "ack", channel: channel.id, number });
}

function reportLoss(channel, number, tasks) {
  const lostMessages = number - channel.number;
  const lostTasks = tasks - channel.tasks;
  console.error(`channel ${channel.id}: lost ${lostMessages} messages, ${lostTasks} tasks`);
  process.exitCode = 1;
  advanceCursor(channel, number, tasks);
}

function onMessage([, encodedHeader, body], fromHistory) {
  const header = decode(encodedHeader);
  addChannelsThrough(header.channel);
  const channel = channels.get(header.channel);
  if (!channel || header.number < channel.number) return;
  channel.publishedMessages = Math.max(channel.publishedMessages, header.number + 1);
  if (header.number > channel.number) {
    if (!fromHistory) return enqueueFetch(channel);
    reportLoss(channel, header.number, header.first);
  }
  if (header.body === "tasks") {
    const lines = Array.from(decodeRows(header, body), (row) => JSON.stringify(row) + "\n");
    process.stdout.write(lines.join(""));
  } else if (header.body === "event" && decode(body).type === "channel_closed") {
    channel.isClosed = true;
  }
  advanceCursor(channel, header.number + 1, header.first + header.tasks);
}

function onFetched(channel, frames) {
  for (let index = 0; index < frames.length; index += 3) onMessage(frames.slice(index, index + 3), true);
  fetchQueue.delete(channel);
  if (isLagging(channel) && frames.length) {
    fetchQueue.add(channel);
  } else if (isLagging(channel) && channel.isFinalFetch) {
    reportLoss(channel, channel.publishedMessages, channel.publishedTasks);
  }
  sendNextFetch();
}

function onProgress(progress) {
  connectEndpoints(progress.endpoints);
  addChannelsThrough(progress.newest);
  hasEnded = progress.ended;
  const heads = new Map([...progress.open, ...(progress.closed ?? [])].map((head) => [head.channel, head]));
  for (const channel of channels.values()) {
    const head = heads.get(channel.id);
    if (head) {
      channel.publishedMessages = Math.max(channel.publishedMessages, head.messages);
      channel.publishedTasks = head.tasks;
    }
    if (head ? isLagging(channel) : !channel.isClosed) enqueueFetch(channel);
  }
}

async function waitForStdout() {
  if (process.stdout.writableNeedDrain) await once(process.stdout, "drain");
}

async function readPublishedMessages() {
  for await (const frames of dataSocket) {
    if (dataSocket.closed) break;
    onMessage(frames, false);
    await waitForStdout();
  }
}

if (process.argv.length !== 3) exitWithError("usage: node read_rows.mjs RUN_DIRECTORY");
process.on("uncaughtException", (error) =>
  exitWithError(error.code === "EAGAIN" ? "the supervisor does not answer" : error),
);
// Relative endpoints work however long the directory's path is.
process.chdir(`${process.argv[2]}/tasktap.sockets`);
dataSocket.subscribe();
controlSocket.connect("ipc://control");
sendRequest({ type: "subscribe", version: 1, subscriber: randomUUID() });

for await (const [encodedReply, ...frames] of controlSocket) {
  const reply = decode(encodedReply);
  if (reply.type === "refused") {
    exitWithError(`refused: ${reply.reason}`);
  } else if (reply.type === "welcome") {
    newestChannel = reply.position.newest;
    for (const cursor of reply.position.cursors) addChannel(cursor.channel, cursor.number, cursor.first);
    connectEndpoints(reply.endpoints);
    readPublishedMessages();
  } else if (reply.type === "progress") {
    onProgress(reply);
  } else if (reply.type === "fetched") {
    onFetched(channels.get(reply.channel), frames);
  }
  if (hasEnded && ![...channels.values()].some(isLagging)) break;
  await waitForStdout();
}
await sendRequest({ type: "leave" });
dataSocket.close();
controlSocket.close();
