// Shows what worker.js finds. The model runs there, so typing never waits for it.

const element = (id) => document.getElementById(id);
const query = element('query');
const results = element('results');
const worker = new Worker('worker.js', { type: 'module' });
let isBusy = true;
let asked; // The query whose results are shown, or on their way.

// One search is under way at a time, and the next takes the latest text.
function search() {
  if (isBusy || query.value.trim() === asked) return;
  isBusy = true;
  worker.postMessage((asked = query.value.trim()));
}

function searchFor(text) {
  query.value = text;
  query.focus();
  search();
}

function row({ text, score }) {
  const button = document.createElement('button');
  button.append(Object.assign(document.createElement('span'), { textContent: text }));
  if (score !== undefined) {
    button.append(Object.assign(document.createElement('span'), { className: 'score', title: 'Similarity', textContent: score.toFixed(2) }));
  }
  button.onclick = () => searchFor(text);
  const item = document.createElement('li');
  item.append(button);
  return item;
}

const handlers = {
  progress({ stage, done, total }) {
    element('stage').textContent = stage;
    Object.assign(element('progress'), { max: total, value: done });
  },
  ready({ backend }) {
    element('loading').hidden = true;
    element('backend').textContent = backend;
    isBusy = false;
    search();
  },
  found({ best, count, milliseconds }) {
    const focused = [...results.children].findIndex((item) => item.contains(document.activeElement));
    results.replaceChildren(...best.map(row));
    results.children[focused]?.firstChild.focus();
    element('time').textContent = asked ? `${count} texts searched in ${milliseconds.toFixed(0)} ms` : `${best.length} of ${count} texts`;
    isBusy = false;
    search();
  },
  failed({ message }) {
    element('loading').hidden = true;
    element('problem').hidden = false;
    element('reason').textContent = `The search cannot run: ${message}`;
  },
};

worker.onmessage = ({ data }) => handlers[data.kind](data);
worker.onerror = (event) => handlers.failed({ message: event.message || 'a script did not load.' });
query.oninput = search;
query.form.onsubmit = (event) => {
  event.preventDefault();
  results.querySelector('button')?.focus();
};
element('retry').onclick = () => location.reload();
for (const button of element('suggestions').children) button.onclick = () => searchFor(button.textContent);

document.onkeydown = (event) => {
  if (event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
  const stops = [query, ...results.querySelectorAll('button')];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (step) stops[Math.max(stops.indexOf(document.activeElement), 0) + step]?.focus();
  else if (event.key === 'Escape') searchFor('');
  else if (event.key === '/' && document.activeElement !== query) query.focus();
  else return;
  event.preventDefault();
};
